//! Flow tables. Their structure is checked, but no frame is ever matched against them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use mlx5_prm::{
    CommandStatus, CreateFlowGroupIn, CreateFlowGroupOut, CreateFlowTableIn, CreateFlowTableOut,
    DeleteFteIn, DeleteFteOut, DestroyFlowGroupIn, DestroyFlowGroupOut, DestroyFlowTableIn,
    DestroyFlowTableOut, FlowDestinationType, ModifyFlowTableIn, ModifyFlowTableOut,
    SetFlowTableRootIn, SetFlowTableRootOut, SetFteIn, SetFteOut, u24,
};

use crate::firmware::Firmware;
use crate::firmware::call::{Call, LIST_TOO_SHORT};
use crate::firmware::objects::{Kind, Uses};
use crate::refusal::{Refusal, Result, require, require_or};

const NIC_RECEIVE: u8 = 0;
/// The `op_mod` that changes an entry, or leaves a type of table without a root.
const ALTERNATIVE: u16 = 1;

#[derive(Debug, Default)]
pub(super) struct Tables {
    sizes: BTreeMap<u32, u64>,
    /// Each group's table, and its entries there.
    groups: BTreeMap<u32, (u24, RangeInclusive<u32>)>,
    /// The last entry of each group, by its table and first entry.
    extents: BTreeMap<(u24, u32), u32>,
    /// The object behind each table's entries, which keeps their group and destinations in use.
    entries: BTreeMap<(u24, u32), u32>,
}

impl Firmware {
    pub(super) fn create_flow_table(
        &mut self,
        call: Call<'_, CreateFlowTableIn>,
    ) -> Result<CreateFlowTableOut> {
        require(self.caps.general().nic_flow_table(), "a flow table needs `nic_flow_table`")?;
        require(call.table_type() == NIC_RECEIVE, "the only `table_type` is that for receiving")?;
        let number = self.create(Kind::FlowTable, Uses::new(call.uid))?;
        self.stock.flow.sizes.insert(number, call.flow_table_context().log_size().count());
        Ok(CreateFlowTableOut::new().with_table_id(u24::new(number)))
    }

    pub(super) fn modify_flow_table(
        &self,
        call: Call<'_, ModifyFlowTableIn>,
    ) -> Result<ModifyFlowTableOut> {
        self.objects.owned(call.uid, Kind::FlowTable, call.table_id())?;
        Ok(ModifyFlowTableOut::new())
    }

    pub(super) fn set_flow_table_root(
        &self,
        call: Call<'_, SetFlowTableRootIn>,
    ) -> Result<SetFlowTableRootOut> {
        if call.op_mod() != ALTERNATIVE {
            self.objects.visible(call.uid, Kind::FlowTable, call.table_id())?;
        }
        Ok(SetFlowTableRootOut::new())
    }

    pub(super) fn destroy_flow_table(
        &mut self,
        call: Call<'_, DestroyFlowTableIn>,
    ) -> Result<DestroyFlowTableOut> {
        self.stock.flow.sizes.remove(&self.objects.destroy(
            call.uid,
            Kind::FlowTable,
            call.table_id(),
        )?);
        Ok(DestroyFlowTableOut::new())
    }

    pub(super) fn create_flow_group(
        &mut self,
        call: Call<'_, CreateFlowGroupIn>,
    ) -> Result<CreateFlowGroupOut> {
        let (table, range) = (call.table_id(), call.start_flow_index()..=call.end_flow_index());
        let mut uses = Uses::new(call.uid);
        uses.add(&self.objects, Kind::FlowTable, table)?;
        let flow = &self.stock.flow;
        let inside = !range.is_empty() && u64::from(*range.end()) < flow.sizes[&table.value()];
        require(inside, "the group's entries are not inside its table")?;
        let before = flow.extents.range((table, 0)..=(table, *range.end())).next_back();
        require(before.is_none_or(|(_, end)| end < range.start()), "the group overlaps another")?;
        let number = self.create(Kind::FlowGroup, uses)?;
        self.stock.flow.extents.insert((table, *range.start()), *range.end());
        self.stock.flow.groups.insert(number, (table, range));
        Ok(CreateFlowGroupOut::new().with_group_id(u24::new(number)))
    }

    pub(super) fn destroy_flow_group(
        &mut self,
        call: Call<'_, DestroyFlowGroupIn>,
    ) -> Result<DestroyFlowGroupOut> {
        let number = self.objects.destroy(call.uid, Kind::FlowGroup, call.group_id())?;
        if let Some((table, range)) = self.stock.flow.groups.remove(&number) {
            self.stock.flow.extents.remove(&(table, *range.start()));
        }
        Ok(DestroyFlowGroupOut::new())
    }

    pub(super) fn set_flow_entry(&mut self, call: Call<'_, SetFteIn>) -> Result<SetFteOut> {
        let (context, place) = (call.flow_context(), (call.table_id(), call.flow_index()));
        let mut uses = Uses::new(call.uid);
        uses.add(&self.objects, Kind::FlowGroup, context.group_id())?;
        let (table, range) = &self.stock.flow.groups[&context.group_id()];
        require(
            *table == place.0 && range.contains(&place.1),
            "`flow_index` is not in the entry's group",
        )?;
        let old = self.stock.flow.entries.get(&place).copied();
        let as_claimed = old.is_some() == (call.op_mod() == ALTERNATIVE);
        require_or(
            as_claimed,
            CommandStatus::BAD_RESOURCE_STATE,
            "the entry is taken, or is not there to change",
        )?;
        old.map_or(Ok(()), |old| self.objects.owned(call.uid, Kind::FlowEntry, old))?;

        let count = context.destination_list_size().value() as usize;
        let destinations = context.destination(call.tail).get(..count).ok_or(LIST_TOO_SHORT)?;
        for destination in destinations {
            let kind = match destination.destination_type() {
                FlowDestinationType::FLOW_TABLE => Kind::FlowTable,
                FlowDestinationType::TIR => Kind::Tir,
                _ => return Err(Refusal::bad("`destination_type` is neither a table nor a TIR")),
            };
            uses.add(&self.objects, kind, destination.destination_id())?;
        }
        let number = self.create(Kind::FlowEntry, uses)?;
        if let Some(old) = self.stock.flow.entries.insert(place, number) {
            self.objects.destroy(call.uid, Kind::FlowEntry, old)?;
        }
        Ok(SetFteOut::new())
    }

    pub(super) fn delete_flow_entry(
        &mut self,
        call: Call<'_, DeleteFteIn>,
    ) -> Result<DeleteFteOut> {
        let place = (call.table_id(), call.flow_index());
        let missing = Refusal::new(CommandStatus::BAD_RESOURCE, "the table has no such entry");
        self.objects.destroy(
            call.uid,
            Kind::FlowEntry,
            *self.stock.flow.entries.get(&place).ok_or(missing)?,
        )?;
        self.stock.flow.entries.remove(&place);
        Ok(DeleteFteOut::new())
    }
}
