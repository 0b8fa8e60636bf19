//! The registers behind `ACCESS_REG`.

use mlx5_prm::{
    AccessRegisterIn, AccessRegisterOp, AccessRegisterOut, CommandStatus, EthernetLinkMode,
    IbLinkSpeed, IbLinkWidth, Layout, PaosReg, PmtuReg, PortStatus, PtysProtocol, PtysReg,
    RegisterHostEndianness, RegisterId,
};
use zerocopy::{FromBytes, IntoBytes};

use super::Firmware;
use super::call::Call;
use super::port::check_port_number;
use super::site::Admin;
use crate::engine::Engine;
use crate::profile::Quirk;
use crate::refusal::{Refusal, Result, require, require_or};

/// An access to a register whose layout is not known yet.
pub(crate) struct Access<'a> {
    pub(crate) write: bool,
    given: &'a [u8],
    answer: &'a mut [u8],
}

impl Access<'_> {
    /// Hands `handler` what the driver sent, and answers with what it returns.
    pub(crate) fn run<R: Layout>(self, handler: impl FnOnce(R) -> Result<R>) -> Result {
        let short = Refusal::new(
            CommandStatus::BAD_INPUT_LENGTH,
            "the input ends before the register does",
        );
        let (given, _) = <R as FromBytes>::read_from_prefix(self.given).map_err(|_| short)?;
        let fits = self.answer.len() >= size_of::<R>();
        require_or(
            fits,
            CommandStatus::BAD_OUTPUT_LENGTH,
            "the output has no room for the register",
        )?;
        self.answer[..size_of::<R>()].copy_from_slice(IntoBytes::as_bytes(&handler(given)?));
        Ok(())
    }
}

impl Firmware {
    pub(super) fn access_register(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, AccessRegisterIn>,
    ) -> Result<AccessRegisterOut> {
        let write = match call.op_mod() {
            AccessRegisterOp::WRITE => true,
            AccessRegisterOp::READ => false,
            _ => return Err(Refusal::unsupported("ACCESS_REG has no such `op_mod`")),
        };
        let id = call.register_id();
        let access = Access { write, given: call.tail, answer: call.output_tail };
        match id {
            RegisterId::HOST_ENDIANNESS => access.run(|given| host_endianness(write, given)),
            RegisterId::PMTU => access.run(|given| self.port_mtu(write, given)),
            RegisterId::PAOS => access.run(|given| self.port_status(engine, write, given)),
            RegisterId::PTYS => access.run(|given| port_speed(engine, write, given)),
            _ => self.stock_register(engine, id, access),
        }?;
        Ok(AccessRegisterOut::new())
    }

    fn port_mtu(&mut self, write: bool, given: PmtuReg) -> Result<PmtuReg> {
        check_port_number(given.local_port())?;
        let vport = &mut self.vport;
        if write {
            require(
                (1..=vport.max_mtu).contains(&given.admin_mtu()),
                "`admin_mtu` is 0 or exceeds `max_mtu`",
            )?;
            vport.mtu = given.admin_mtu();
        }
        Ok(given.with_max_mtu(vport.max_mtu).with_admin_mtu(vport.mtu).with_oper_mtu(vport.mtu))
    }

    fn port_status(&mut self, engine: &mut Engine, write: bool, given: PaosReg) -> Result<PaosReg> {
        check_port_number(given.local_port())?;
        require(!(write && given.ee()), "the port's events cannot be switched")?;
        if write && given.ase() {
            require(
                [PortStatus::UP, PortStatus::DOWN].contains(&given.admin()),
                "`admin_status` is neither up nor down",
            )?;
            require(!self.profile.has(Quirk::PortStaysDown), "the port cannot be switched")?;
            self.set_admin(
                engine,
                Admin { port_up: given.admin() == PortStatus::UP, ..self.admin },
            );
        }
        let [admin, actual] = [self.admin.port_up, engine.port().up]
            .map(|up| if up { PortStatus::UP } else { PortStatus::DOWN });
        Ok(given.with_admin(admin).with_oper(actual))
    }
}

fn host_endianness(write: bool, given: RegisterHostEndianness) -> Result<RegisterHostEndianness> {
    let big = cfg!(target_endian = "big");
    require(!write || given.he() == big, "the host's byte order is not the model's")?;
    Ok(given.with_he(big))
}

/// Every card claims 100 Gb/s on four lanes.
fn port_speed(engine: &Engine, write: bool, given: PtysReg) -> Result<PtysReg> {
    let width = [IbLinkWidth::X4].into();
    let speed = [IbLinkSpeed::EDR].into();
    let mode = [EthernetLinkMode::BASE_100G_CR4].into();
    check_port_number(given.local_port())?;
    require(!write, "the port's speed cannot be changed")?;
    match (given.proto_mask(), engine.port().ethernet) {
        (PtysProtocol::INFINIBAND, false) => Ok(given
            .with_ib_widths_capability(width)
            .with_ib_widths_admin(width)
            .with_ib_widths_oper(width)
            .with_ib_speeds_capability(speed)
            .with_ib_speeds_admin(speed)
            .with_ib_speeds_oper(speed)),
        (PtysProtocol::ETHERNET, true) => Ok(given
            .with_eth_modes_capability(mode)
            .with_eth_modes_admin(mode)
            .with_eth_modes_oper(mode)),
        _ => Err(Refusal::bad("`proto_mask` is not the port's link layer")),
    }
}
