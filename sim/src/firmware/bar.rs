//! Accesses to configuration space and BAR0.

use mlx5_prm::{
    BitSet, CmdQueueEntry, CommandDoorbell, CommandSlot, Eqe, EventType, Field, InitialSeg, Log2,
    NicInterface, u4, u5, u20, u24,
};
use zerocopy::IntoBytes;

use super::queue::{Entry, LOG_SLOTS};
use super::{Firmware, PAGE};
use crate::engine::Engine;
use crate::profile::Profile;

/// The first page of BAR0 that is a UAR. Below it are the initialization segment and MSI-X.
pub(super) const FIRST_UAR: u32 = 0x10;
const INTERFACE_REVISION: u16 = 5;

pub(super) fn initial_segment(profile: &Profile) -> Box<InitialSeg> {
    let [major, minor, subminor] = profile.firmware();
    let stride = Log2::from_count(CmdQueueEntry::BYTES as u64).expect("a power of two");
    let segment = InitialSeg::new()
        .with_fw_rev_major(major)
        .with_fw_rev_minor(minor)
        .with_fw_rev_subminor(subminor)
        .with_cmd_interface_rev(INTERFACE_REVISION)
        .with_log_cmdq_size(Log2::new(u4::new(LOG_SLOTS)))
        .with_log_cmdq_stride(stride);
    Box::new(segment)
}

/// The dword that holds `register`, if a write covers all of it.
fn written(register: Field, offset: u64, bytes: &[u8]) -> Option<u32> {
    let at = (register.dword_offset() as u64).checked_sub(offset)?;
    Some(u32::from_be_bytes(*bytes.get(at as usize..)?.first_chunk()?))
}

impl Firmware {
    pub(crate) fn config_read(&mut self, offset: u64, bytes: &mut [u8]) {
        if self.faults.removed { bytes.fill(u8::MAX) } else { self.config.read(offset, bytes) }
    }

    pub(crate) fn config_write(&mut self, engine: &mut Engine, offset: u64, bytes: &[u8]) {
        if self.faults.removed {
            return;
        }
        if self.config.write(offset, bytes) {
            self.reset(engine);
        }
        engine.dma_mut().set_bus_master(self.config.bus_master());
    }

    pub(crate) fn bar_read(&mut self, engine: &mut Engine, offset: u64, bytes: &mut [u8]) {
        if self.faults.removed {
            return bytes.fill(u8::MAX);
        }
        if self.read_device_memory(engine, offset, bytes) {
            return;
        }
        self.segment.set_internal_timer(engine.ticks());
        // Counting its reads, it moves in virtual time too.
        if !self.faults.dead && offset == InitialSeg::HEALTH_COUNTER.dword_offset() as u64 {
            let next = self.segment.health_counter().wrapping_add(u24::new(1));
            self.segment.set_health_counter(next);
        }
        let held = self.segment.as_bytes().get(offset as usize..).unwrap_or_default();
        let len = held.len().min(bytes.len());
        bytes[..len].copy_from_slice(&held[..len]);
        bytes[len..].fill(0);
    }

    pub(crate) fn bar_write(&mut self, engine: &mut Engine, offset: u64, bytes: &[u8]) {
        if self.faults.removed || self.write_device_memory(engine, offset, bytes) {
            return;
        }
        if let Ok(uar @ FIRST_UAR..) = u32::try_from(offset / PAGE) {
            if !self.cut_off {
                engine.write_uar(uar, (offset % PAGE) as usize, bytes);
            }
            return;
        }
        // Drivers write the two halves of the queue's address in either order.
        if let Some(high) = written(InitialSeg::CMDQ_PHY_ADDR_63_32, offset, bytes) {
            self.segment.set_cmdq_phy_addr_63_32(high);
        }
        if let Some(dword) = written(InitialSeg::CMDQ_PHY_ADDR_31_12, offset, bytes) {
            self.write_interface(engine, dword);
        }
        if let Some(dword) = written(InitialSeg::COMMAND_DOORBELL_VECTOR, offset, bytes) {
            self.ring_commands(engine, CommandDoorbell::from_array(dword.to_be_bytes()).slots());
        }
    }

    /// The dword with the low half of the queue's address and the state of the interface.
    fn write_interface(&mut self, engine: &mut Engine, dword: u32) {
        let state = InitialSeg::NIC_INTERFACE_STATE.extract(dword);
        if state == u32::from(NicInterface::FULL_DRIVER.raw().value()) {
            let low = InitialSeg::CMDQ_PHY_ADDR_31_12.extract(dword);
            self.segment.set_cmdq_phy_addr_31_12(u20::new(low));
            self.segment.set_nic_interface_state(NicInterface::FULL_DRIVER);
        } else {
            // Both a fast teardown and a software reset end with the interface disabled.
            self.restart(engine);
            self.cut_off = true;
            self.segment.set_nic_interface_state(NicInterface::DISABLED);
        }
    }

    /// Runs the commands in these slots.
    pub(super) fn ring_commands(&mut self, engine: &mut Engine, slots: BitSet<CommandSlot, 32>) {
        if self.faults.dead || self.segment.nic_interface_state() != NicInterface::FULL_DRIVER {
            return;
        }
        let queue = self.segment.cmdq_phy_addr().get().get();
        // The command that creates the EQ is still polled for.
        let by_event = !self.command_eqs.is_empty();
        let mut finished = BitSet::new();
        let all = (0..u32::BITS as u8).map(|number| CommandSlot::from_raw(u5::new(number)));
        for slot in all.filter(|&slot| slots.contains(slot)) {
            let Some(entry) = Entry::take(engine.dma(), queue, slot.raw().into()) else {
                engine.log().violation(format_args!(
                    "command slot {} was rung, but is out of reach or not the device's",
                    slot.raw()
                ));
                continue;
            };
            if self.serve(engine, slot, entry) {
                finished = finished.with(slot);
            }
        }
        if by_event && !finished.is_empty() {
            let mut event = Eqe::new().with_event_type(EventType::CMD);
            event.event_data_mut().command_mut().set_slots(finished);
            engine.raise(event);
        }
        self.ask_for_pages(engine);
    }

    /// Says whether the entry went back to the driver.
    fn serve(&mut self, engine: &mut Engine, slot: CommandSlot, entry: Entry) -> bool {
        let outcome = match entry.receive(engine.dma()) {
            Ok(mut message) => {
                let Some(verdict) = self.faults.admit(slot, &message.input) else { return false };
                self.execute(engine, verdict, &message.input, &mut message.output);
                entry.answer(engine.dma(), &message)
            }
            Err(status) => {
                let slot = slot.raw();
                engine.log().violation(format_args!("command slot {slot} is malformed: {status}"));
                entry.give_back(engine.dma(), status)
            }
        };
        if outcome.is_err() {
            engine.log().violation("the command queue is not mapped for writing");
        }
        outcome.is_ok()
    }
}
