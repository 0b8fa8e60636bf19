//! Management datagrams and counters. All counters but `out_of_buffer` stay at zero.

use mlx5_prm::{
    AllocQCounterIn, AllocQCounterOut, DeallocQCounterIn, DeallocQCounterOut, MadAttribute,
    MadClass, MadIfcIn, MadIfcOut, MadMethod, MadStatus, NodeDescReg, PpcntReg, PvlcReg,
    QueryQCounterIn, QueryQCounterOut, QueryVportCounterIn, QueryVportCounterOut, u4,
};

use crate::engine::Engine;
use crate::firmware::Firmware;
use crate::firmware::call::Call;
use crate::firmware::objects::{Kind, Uses};
use crate::firmware::port::check_port_number;
use crate::refusal::{Result, require};

pub(super) fn query_vport_counter(
    call: Call<'_, QueryVportCounterIn>,
) -> Result<QueryVportCounterOut> {
    require(!call.other_vport(), "the function manages no `other_vport`")?;
    Ok(QueryVportCounterOut::new())
}

pub(super) fn port_counters(given: PpcntReg) -> Result<PpcntReg> {
    check_port_number(given.local_port())?;
    Ok(PpcntReg::new().with_local_port(given.local_port()).with_grp(given.grp()))
}

pub(super) fn virtual_lanes(write: bool, given: PvlcReg) -> Result<PvlcReg> {
    const LANES: u4 = u4::new(4);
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

    /// The only agent is a performance agent with no optional capability. Linux asks for it on
    /// Ethernet ports too.
    pub(super) fn mad_ifc(&self, call: Call<'_, MadIfcIn>) -> Result<MadIfcOut> {
        require(call.port() == 1, "the function has one `port`")?;
        let mad = call.mad();
        let known = (mad.mgmt_class(), mad.method(), mad.attr_id())
            == (MadClass::PERFORMANCE, MadMethod::GET, MadAttribute::CLASS_PORT_INFO);
        let mut answer = MadIfcOut::new();
        *answer.response_mad_packet_mut() = mad
            .with_response(true)
            .with_method(MadMethod::GET)
            .with_status(if known { MadStatus::OK } else { MadStatus::UNSUPPORTED_ATTRIBUTE });
        answer.response_mad_packet_mut().data_mut().fill(0);
        Ok(answer)
    }

    pub(super) fn alloc_q_counter(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, AllocQCounterIn>,
    ) -> Result<AllocQCounterOut> {
        let number = self.create(Kind::QCounter, Uses::new(call.uid))?;
        *engine.out_of_buffer(number as u8) = 0;
        Ok(AllocQCounterOut::new().with_counter_set_id(number as u8))
    }

    pub(super) fn dealloc_q_counter(
        &mut self,
        call: Call<'_, DeallocQCounterIn>,
    ) -> Result<DeallocQCounterOut> {
        self.objects.destroy(call.uid, Kind::QCounter, call.counter_set_id())?;
        Ok(DeallocQCounterOut::new())
    }

    pub(super) fn query_q_counter(
        &self,
        engine: &mut Engine,
        call: Call<'_, QueryQCounterIn>,
    ) -> Result<QueryQCounterOut> {
        self.objects.visible(call.uid, Kind::QCounter, call.counter_set_id())?;
        let count = engine.out_of_buffer(call.counter_set_id());
        let count = if call.clear() { std::mem::take(count) } else { *count };
        Ok(QueryQCounterOut::new().with_out_of_buffer(count))
    }
}
