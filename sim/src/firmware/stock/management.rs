//! Management datagrams, and the registers that describe a port.

use mlx5_prm::{
    CounterGroup, IbPortCntrsGrpDataLayout, MadAttribute, MadClass, MadIfcIn, MadIfcOut, MadMethod,
    MadStatus, NodeDescReg, PpcntReg, PvlcReg,
};
use zerocopy::IntoBytes;

use crate::engine::Engine;
use crate::firmware::Firmware;
use crate::firmware::call::Call;
use crate::firmware::infiniband::VIRTUAL_LANES as LANES;
use crate::firmware::port::check_port_number;
use crate::refusal::{Result, require};
use crate::wire::headers::{SmpData, SubnetAttribute};

/// The other groups count Ethernet frames and faults of the cable, of which the model has none.
pub(super) fn port_counters(engine: &Engine, given: PpcntReg) -> Result<PpcntReg> {
    check_port_number(given.local_port())?;
    require(!given.clr(), "the port's counters cannot be cleared")?;
    let mut answer = PpcntReg::new().with_local_port(given.local_port()).with_grp(given.grp());
    if given.group() == CounterGroup::INFINIBAND_PORT {
        let counts = engine.port_counts();
        let group = IbPortCntrsGrpDataLayout::new()
            .with_link_downed_counter(counts.times_down.try_into().unwrap_or(u8::MAX))
            .with_port_xmit_discards(counts.unsent.packets.try_into().unwrap_or(u16::MAX))
            .with_port_rcv_errors(counts.refused.packets.try_into().unwrap_or(u16::MAX));
        let place = &mut answer.as_mut_bytes()[PpcntReg::COUNTER_SET.byte_offset()..];
        group.write_to_prefix(place).expect("a group fits the register");
    }
    Ok(answer)
}

pub(super) fn virtual_lanes(write: bool, given: PvlcReg) -> Result<PvlcReg> {
    check_port_number(given.local_port())?;
    require(!write, "the port's virtual lanes cannot be changed")?;
    Ok(given.with_vl_hw_cap(LANES).with_vl_admin(LANES).with_vl_operational(LANES))
}

impl Firmware {
    pub(super) fn node_description(&mut self, write: bool, given: NodeDescReg) -> NodeDescReg {
        if write {
            self.stock.description = Some(given);
        }
        self.stock.description.unwrap_or_else(|| {
            let mut register = NodeDescReg::new();
            register
                .description_mut()
                .iter_mut()
                .zip(b"software ConnectX")
                .for_each(|(to, from)| *to = *from);
            register
        })
    }

    /// The port's agents answer two questions: which optional performance counters there are (none),
    /// and what state the port is in. Both are asked of Ethernet ports too.
    pub(super) fn mad_ifc(&self, engine: &Engine, call: Call<'_, MadIfcIn>) -> Result<MadIfcOut> {
        const PORT_INFO: MadAttribute = MadAttribute::from_raw(SubnetAttribute::PORT_INFO.raw());
        require(call.port() == 1, "the function has one `port`")?;
        let (mad, mut data) = (call.mad(), SmpData::new());
        let status = match (mad.mgmt_class(), mad.method(), mad.attr_id()) {
            (MadClass::PERFORMANCE, MadMethod::GET, MadAttribute::CLASS_PORT_INFO) => MadStatus::OK,
            // Port 0 stands for the one that the MAD came by.
            (MadClass::SUBNET, MadMethod::GET, PORT_INFO) if mad.attr_mod() <= 1 => {
                data.set_port_info(self.port_info(engine.port()));
                MadStatus::OK
            }
            _ => MadStatus::UNSUPPORTED_ATTRIBUTE,
        };
        let response = mad.with_response(true).with_method(MadMethod::GET).with_status(status);
        let answer = MadIfcOut::new().with_response_mad_packet(response.with_data(data.to_array()));
        Ok(answer)
    }
}
