//! The commands that only Linux's drivers and UCX send.
//!
//! Their objects are numbered, owned and checked like all others, but carry no traffic.

mod ethernet;
mod flow;
mod management;

use std::collections::BTreeMap;

use mlx5_prm::{CommandOpcode as Op, EthernetQueueState, NodeDescReg, RegisterId};

use super::Firmware;
use super::call::Request;
use super::register::Access;
use crate::engine::Engine;
use crate::refusal::{Refusal, Result};

/// What must be remembered of these objects beyond their numbers.
#[derive(Debug, Default)]
pub(super) struct Stock {
    receive_queues: BTreeMap<u32, EthernetQueueState>,
    /// How many receive queues each RQ table has room for.
    rqt_sizes: BTreeMap<u32, u16>,
    flow: flow::Tables,
    /// Once a driver has set it.
    description: Option<NodeDescReg>,
}

impl Firmware {
    pub(super) fn stock_register(
        &mut self,
        engine: &Engine,
        id: RegisterId,
        access: Access<'_>,
    ) -> Result {
        let write = access.write;
        match id {
            RegisterId::NODE_DESC => access.run(|given| Ok(self.node_description(write, given))),
            RegisterId::PPCNT => access.run(|given| management::port_counters(engine, given)),
            RegisterId::PVLC if !engine.port().ethernet => {
                access.run(|given| management::virtual_lanes(write, given))
            }
            _ => Err(Refusal::bad("the model does not have this register")),
        }
    }

    pub(super) fn stock_command(
        &mut self,
        engine: &mut Engine,
        opcode: Op,
        request: Request<'_>,
    ) -> Result {
        match opcode {
            Op::MAD_IFC => request.run(|call| self.mad_ifc(engine, call)),

            Op::ALLOC_TRANSPORT_DOMAIN => request.run(|call| self.alloc_transport_domain(call)),
            Op::DEALLOC_TRANSPORT_DOMAIN => request.run(|call| self.dealloc_transport_domain(call)),
            Op::CREATE_TIS => request.run(|call| self.create_tis(call)),
            Op::DESTROY_TIS => request.run(|call| self.destroy_tis(call)),
            Op::CREATE_TIR => request.run(|call| self.create_tir(call)),
            Op::MODIFY_TIR => request.run(|call| self.modify_tir(call)),
            Op::DESTROY_TIR => request.run(|call| self.destroy_tir(call)),
            Op::CREATE_RQT => request.run(|call| self.create_rqt(call)),
            Op::MODIFY_RQT => request.run(|call| self.modify_rqt(call)),
            Op::DESTROY_RQT => request.run(|call| self.destroy_rqt(call)),
            Op::CREATE_RQ => request.run(|call| self.create_rq(call)),
            Op::MODIFY_RQ => request.run(|call| self.modify_rq(call)),
            Op::DESTROY_RQ => request.run(|call| self.destroy_rq(call)),
            Op::CREATE_SQ => request.run(|call| self.create_sq(engine, call)),
            Op::MODIFY_SQ => request.run(|call| self.modify_sq(engine, call)),
            Op::DESTROY_SQ => request.run(|call| self.destroy_sq(engine, call)),

            Op::CREATE_FLOW_TABLE => request.run(|call| self.create_flow_table(call)),
            Op::MODIFY_FLOW_TABLE => request.run(|call| self.modify_flow_table(call)),
            Op::SET_FLOW_TABLE_ROOT => request.run(|call| self.set_flow_table_root(call)),
            Op::DESTROY_FLOW_TABLE => request.run(|call| self.destroy_flow_table(call)),
            Op::CREATE_FLOW_GROUP => request.run(|call| self.create_flow_group(call)),
            Op::DESTROY_FLOW_GROUP => request.run(|call| self.destroy_flow_group(call)),
            Op::SET_FLOW_TABLE_ENTRY => request.run(|call| self.set_flow_entry(call)),
            Op::DELETE_FLOW_TABLE_ENTRY => request.run(|call| self.delete_flow_entry(call)),
            _ => Err(Refusal::unsupported("the model does not have this command")),
        }
    }
}
