//! The control path: configuration space, the initialization segment and commands.
//!
//! A handler checks its whole command before it changes anything, so a refused command leaves no
//! trace. The data path is told only of what has passed.

mod bar;
mod boot;
mod call;
pub(crate) mod config;
mod counters;
mod cq;
mod dct;
mod device_memory;
mod dispatch;
mod fault;
mod infiniband;
mod key;
mod multicast;
mod objects;
mod pages;
mod port;
mod qp;
mod queue;
mod register;
mod ring;
mod rmp;
mod rules;
mod site;
mod stock;
mod streams;
mod transition;
mod unsupported;
mod xrc;

use std::collections::HashMap;
use std::net::Ipv6Addr;

use mlx5_prm::{InitialSeg, QpcExt};

pub use self::fault::CommandFault;
use self::objects::{Kind, Objects, Uses};
use crate::engine::Engine;
use crate::profile::{CapPages, LinkLayer, Profile, Quirk};
use crate::refusal::{Refusal, Result};

/// The adapter's page.
const PAGE: u64 = 1 << crate::memory::pages::LOG_PAGE;

pub(crate) struct Firmware {
    profile: Profile,
    config: config::ConfigSpace,
    segment: Box<InitialSeg>,
    stage: boot::Stage,
    /// The function was stopped under a driver that may not know yet, and may still ring doorbells.
    cut_off: bool,
    issi: u16,
    /// The capabilities in force.
    caps: CapPages,
    borrowed: pages::Borrowed,
    vport: port::Vport,
    admin: site::Admin,
    claims: site::Claims,
    objects: Objects,
    allocations: device_memory::Allocations,
    umems: HashMap<u32, ring::Umem>,
    /// The umem of each CQ whose ring is in one.
    cq_umems: HashMap<u32, u32>,
    /// Of the QPs that were created with one.
    qp_extensions: HashMap<u32, QpcExt>,
    /// The object that stands for each QP's place in a multicast group.
    attachments: HashMap<(Ipv6Addr, u32), u32>,
    /// The EQs that are told of finished commands.
    command_eqs: Vec<u8>,
    stock: stock::Stock,
    faults: fault::Faults,
    last_refusal: Option<Refusal>,
}

impl Firmware {
    /// Powers on.
    pub(crate) fn new(profile: Profile, engine: &mut Engine) -> Self {
        let mut firmware = Self::after_reset(profile, engine);
        let (profile, port) = (&firmware.profile, engine.port_mut());
        if profile.has(Quirk::LimitedPkeyFirst) {
            port.pkeys = vec![0x7fff, 0x8001];
        }
        if profile.has(Quirk::AliasGuids) {
            port.alias_guids = infiniband::alias_guids(port);
        }
        port.managed = !profile.has(Quirk::NoSubnetManager);
        port.adaptive_levels = profile.has(Quirk::AdaptiveLevels).then_some(port::ADAPTIVE_LEVELS);
        if profile.has(Quirk::PortLeftDown) || port.ethernet && profile.has(Quirk::PortStaysDown) {
            firmware.set_admin(engine, site::Admin { port_up: false, uplink_up: false });
        }
        firmware
    }

    fn after_reset(profile: Profile, engine: &mut Engine) -> Self {
        let ethernet = profile.link_layer() == LinkLayer::Ethernet;
        engine.port_mut().ethernet = ethernet;
        engine.conditions_mut().quirks = profile.quirk_set();
        engine.conditions_mut().umr_limits = profile.general().into();
        let firmware = Self {
            config: config::ConfigSpace::new(profile.device_id(), ethernet),
            segment: bar::initial_segment(&profile),
            stage: boot::Stage::Disabled,
            cut_off: false,
            issi: 0,
            caps: profile.power_on().clone(),
            borrowed: Default::default(),
            vport: port::Vport::new(ethernet),
            admin: site::Admin::UP,
            claims: Default::default(),
            objects: Default::default(),
            allocations: Default::default(),
            umems: Default::default(),
            cq_umems: Default::default(),
            qp_extensions: Default::default(),
            attachments: Default::default(),
            command_eqs: Vec::new(),
            stock: Default::default(),
            faults: Default::default(),
            last_refusal: None,
            profile,
        };
        firmware.apply_caps(engine);
        firmware.apply_claims(engine);
        firmware
    }

    /// A function-level reset.
    pub(crate) fn reset(&mut self, engine: &mut Engine) {
        if self.faults.removed {
            return;
        }
        self.restart(engine);
        self.config = config::ConfigSpace::new(self.profile.device_id(), engine.port().ethernet);
        engine.dma_mut().set_bus_master(false);
    }

    /// Takes everything but configuration space and the port's administrative state back to power-on.
    fn restart(&mut self, engine: &mut Engine) {
        engine.reset();
        engine.set_halted(false);
        if self.profile.has(Quirk::ResetRaisesPort) {
            self.set_admin(engine, site::Admin::UP);
        }
        let old = std::mem::replace(self, Self::after_reset(self.profile.clone(), engine));
        (self.config, self.admin) = (old.config, old.admin);
        self.faults.planned = old.faults.planned;
        self.last_refusal = old.last_refusal;
    }

    /// How many objects exist, by kind.
    pub(crate) fn census(&self) -> Vec<(&'static str, usize)> {
        self.objects.census().collect()
    }

    pub(crate) fn last_refusal(&self) -> Option<Refusal> {
        self.last_refusal
    }

    /// Gives a new object its number. Nothing may refuse the command after this.
    fn create(&mut self, kind: Kind, uses: Uses) -> Result<u32> {
        self.objects.create(self.caps.general(), kind, uses)
    }
}
