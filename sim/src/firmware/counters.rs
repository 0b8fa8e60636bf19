//! Sets of counters, and the counters of the port.

use mlx5_prm::{
    AllocQCounterIn, AllocQCounterOut, DeallocQCounterIn, DeallocQCounterOut, QueryQCounterIn,
    QueryQCounterOut, QueryVportCounterIn, QueryVportCounterOut,
};

use super::Firmware;
use super::call::Call;
use super::objects::{Kind, Uses};
use crate::engine::Engine;
use crate::refusal::{Result, require};

const ONE_VPORT: &str = "the function manages no `other_vport`";

impl Firmware {
    pub(super) fn alloc_q_counter(
        &mut self,
        engine: &mut Engine,
        call: Call<'_, AllocQCounterIn>,
    ) -> Result<AllocQCounterOut> {
        let set = self.create(Kind::QCounter, Uses::new(call.uid))? as u8;
        engine.counter_sets().clear(set);
        Ok(AllocQCounterOut::new().with_counter_set_id(set))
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
        require(!call.other_vport() && !call.aggregate(), ONE_VPORT)?;
        let set = call.counter_set_id();
        self.objects.visible(call.uid, Kind::QCounter, set)?;
        let answer = engine.counter_sets().read(set);
        if call.clear() {
            engine.counter_sets().clear(set);
        }
        Ok(answer)
    }

    pub(super) fn query_vport_counter(
        &self,
        engine: &Engine,
        call: Call<'_, QueryVportCounterIn>,
    ) -> Result<QueryVportCounterOut> {
        require(!call.other_vport(), ONE_VPORT)?;
        require(!call.clear(), "the port's counters cannot be cleared")?;
        let counts = engine.port_counts();
        Ok(QueryVportCounterOut::new()
            .with_received_ib_unicast(counts.received.into())
            .with_transmitted_ib_unicast(counts.sent.into())
            .with_received_ib_multicast(counts.received_for_groups.into())
            .with_transmitted_ib_multicast(counts.sent_to_groups.into())
            .with_received_errors(counts.refused.into())
            .with_transmit_errors(counts.unsent.into()))
    }
}
