//! From an opcode to its handler.

use mlx5_prm::{
    CommandIn, CommandOpcode as Op, CommandOut, CommandStatus, Init2rtrQpIn, NopIn, NopOut,
    Rst2initQpIn, Rtr2rtsQpIn, Sqd2rtsQpIn, Sqerr2rtsQpIn,
};
use zerocopy::IntoBytes;

use super::Firmware;
use super::boot::Stage;
use super::call::{Call, Request};
use super::objects::{Kind, Uid};
use super::transition::Transition;
use crate::engine::Engine;
use crate::log::Record;
use crate::log::header;
use crate::profile::Quirk;
use crate::refusal::{Refusal, Result, require, require_or};

/// The commands that a user context may not send.
const PRIVILEGED: &[Op] = &[
    Op::ENABLE_HCA,
    Op::DISABLE_HCA,
    Op::INIT_HCA,
    Op::TEARDOWN_HCA,
    Op::SET_ISSI,
    Op::SET_HCA_CAP,
    Op::QUERY_PAGES,
    Op::MANAGE_PAGES,
    Op::CREATE_UCTX,
    Op::DESTROY_UCTX,
    Op::SET_ROCE_ADDRESS,
    Op::MODIFY_NIC_VPORT_CONTEXT,
    Op::MODIFY_HCA_VPORT_CONTEXT,
    Op::MODIFY_VPORT_STATE,
    Op::SET_L2_TABLE_ENTRY,
    Op::DELETE_L2_TABLE_ENTRY,
    Op::ACCESS_REG,
    Op::ALLOC_MEMIC,
    Op::DEALLOC_MEMIC,
    Op::MODIFY_MEMIC,
];

/// The commands whose `op_mod` means something. In all others it must be 0.
const MODIFIED: &[Op] = &[
    Op::QUERY_HCA_CAP,
    Op::SET_HCA_CAP,
    Op::QUERY_PAGES,
    Op::MANAGE_PAGES,
    Op::ACCESS_REG,
    Op::MODIFY_CQ,
    Op::ARM_XRC_SRQ,
    Op::MODIFY_MEMIC,
    Op::QUERY_VPORT_STATE,
    Op::MODIFY_VPORT_STATE,
    Op::MAD_IFC,
    Op::SET_FLOW_TABLE_ENTRY,
    Op::SET_FLOW_TABLE_ROOT,
];

/// Whether a function at this stage takes the command.
fn in_season(stage: Stage, opcode: Op) -> bool {
    match opcode {
        Op::NOP => true,
        Op::ENABLE_HCA => stage != Stage::Running,
        Op::DISABLE_HCA | Op::SET_ISSI | Op::SET_HCA_CAP | Op::INIT_HCA => stage == Stage::Enabled,
        Op::QUERY_ISSI
        | Op::QUERY_HCA_CAP
        | Op::QUERY_PAGES
        | Op::MANAGE_PAGES
        | Op::QUERY_ADAPTER
        | Op::ACCESS_REG => stage != Stage::Disabled,
        _ => stage == Stage::Running,
    }
}

impl Firmware {
    /// Answers a command, which runs only if `verdict` allows.
    pub(super) fn execute(
        &mut self,
        engine: &mut Engine,
        verdict: Result,
        input: &[u8],
        output: &mut [u8],
    ) {
        engine.age_flushes();
        let head: CommandIn = header(input);
        let request = Request { uid: Uid(head.uid()), input, output };
        let plain = verdict.is_ok() && self.profile.has(Quirk::PlainStatuses);
        let refusal = verdict
            .and_then(|()| self.check_header(&head))
            .and_then(|()| super::unsupported::check(head.opcode(), input))
            .and_then(|()| self.dispatch(engine, head.opcode(), request))
            .err()
            .map(|refusal| if plain { Refusal::bad(refusal.reason()) } else { refusal });
        if let Some(refusal) = refusal {
            let answer =
                CommandOut::new().with_status(refusal.status()).with_syndrome(refusal.syndrome());
            output.fill(0);
            output.iter_mut().zip(answer.as_bytes()).for_each(|(to, from)| *to = *from);
            self.last_refusal = Some(refusal);
        }
        engine.log().trace(Record::Command { input, output, refusal });
    }

    fn check_header(&self, head: &CommandIn) -> Result {
        let (opcode, uid) = (head.opcode(), Uid(head.uid()));
        let early = "the function is not at a stage of its start that takes this command";
        require_or(in_season(self.stage, opcode), CommandStatus::BAD_SYS_STATE, early)?;
        let plain = head.op_mod() == 0 || MODIFIED.contains(&opcode);
        require_or(plain, CommandStatus::BAD_OP, "the command has no such `op_mod`")?;
        require(head.vhca_tunnel_id() == 0, "`vhca_tunnel_id` is not supported")?;
        if uid.is_user() {
            self.objects.visible(Uid::DRIVER, Kind::Uctx, uid.0)?;
            let allowed = !PRIVILEGED.contains(&opcode);
            require_or(allowed, CommandStatus::BAD_OP, "a user context may not send this command")?;
        }
        Ok(())
    }

    fn dispatch(&mut self, engine: &mut Engine, opcode: Op, request: Request<'_>) -> Result {
        macro_rules! transition {
            ($input:ty, $transition:ident) => {
                request.run(|call: Call<'_, $input>| {
                    let (transition, optional) = (Transition::$transition, *call.optional());
                    self.transition(
                        engine,
                        call.uid,
                        call.qpn(),
                        transition,
                        optional,
                        call.qpc(),
                    )?;
                    Ok(Default::default())
                })
            };
        }

        match opcode {
            Op::NOP => request.run(|_: Call<'_, NopIn>| Ok(NopOut::new())),
            Op::ENABLE_HCA => request.run(|call| self.enable_hca(call)),
            Op::DISABLE_HCA => request.run(|call| self.disable_hca(engine, call)),
            Op::QUERY_ISSI => request.run(|call| self.query_issi(call)),
            Op::SET_ISSI => request.run(|call| self.set_issi(call)),
            Op::QUERY_PAGES => request.run(|call| self.query_pages(call)),
            Op::MANAGE_PAGES => request.run(|call| self.manage_pages(engine, call)),
            Op::QUERY_HCA_CAP => request.run(|call| self.query_hca_cap(call)),
            Op::SET_HCA_CAP => request.run(|call| self.set_hca_cap(engine, call)),
            // Its input has grown over the years, by fields that the model has no use for.
            Op::INIT_HCA => self.init_hca(),
            Op::TEARDOWN_HCA => request.run(|call| self.teardown_hca(engine, call)),
            Op::QUERY_ADAPTER => request.run(|call| self.query_adapter(call)),
            Op::QUERY_SPECIAL_CONTEXTS => request.run(|call| self.query_special_contexts(call)),

            Op::CREATE_UCTX => request.run(|call| self.create_uctx(call)),
            Op::DESTROY_UCTX => request.run(|call| self.destroy_uctx(call)),
            Op::ALLOC_PD => request.run(|call| self.alloc_pd(call)),
            Op::DEALLOC_PD => request.run(|call| self.dealloc_pd(call)),
            Op::ALLOC_UAR => request.run(|call| self.alloc_uar(engine, call)),
            Op::DEALLOC_UAR => request.run(|call| self.dealloc_uar(engine, call)),
            Op::CREATE_UMEM => request.run(|call| self.create_umem(call)),
            Op::DESTROY_UMEM => request.run(|call| self.destroy_umem(call)),
            Op::CREATE_MKEY => request.run(|call| self.create_mkey(engine, call)),
            Op::QUERY_MKEY => request.run(|call| self.query_mkey(engine, call)),
            Op::DESTROY_MKEY => request.run(|call| self.destroy_mkey(engine, call)),
            Op::ALLOC_MEMIC => request.run(|call| self.alloc_memic(engine, call)),
            Op::DEALLOC_MEMIC => request.run(|call| self.dealloc_memic(engine, call)),
            Op::MODIFY_MEMIC => request.run(|call| self.modify_memic(call)),

            Op::ALLOC_Q_COUNTER => request.run(|call| self.alloc_q_counter(engine, call)),
            Op::DEALLOC_Q_COUNTER => request.run(|call| self.dealloc_q_counter(call)),
            Op::QUERY_Q_COUNTER => request.run(|call| self.query_q_counter(engine, call)),
            Op::QUERY_VPORT_COUNTER => request.run(|call| self.query_vport_counter(engine, call)),

            Op::CREATE_EQ => request.run(|call| self.create_eq(engine, call)),
            Op::QUERY_EQ => request.run(|call| self.query_eq(engine, call)),
            Op::DESTROY_EQ => request.run(|call| self.destroy_eq(engine, call)),
            Op::CREATE_CQ => request.run(|call| self.create_cq(engine, call)),
            Op::QUERY_CQ => request.run(|call| self.query_cq(engine, call)),
            Op::MODIFY_CQ => request.run(|call| self.modify_cq(engine, call)),
            Op::DESTROY_CQ => request.run(|call| self.destroy_cq(engine, call)),

            Op::CREATE_QP => request.run(|call| self.create_qp(engine, call)),
            Op::QUERY_QP => request.run(|call| self.query_qp(engine, call)),
            Op::DESTROY_QP => request.run(|call| self.destroy_qp(engine, call)),
            Op::RST2INIT_QP => transition!(Rst2initQpIn, RstToInit),
            Op::INIT2INIT_QP => request.run(|call| self.init_to_init(engine, call)),
            Op::INIT2RTR_QP => transition!(Init2rtrQpIn, InitToRtr),
            Op::RTR2RTS_QP => transition!(Rtr2rtsQpIn, RtrToRts),
            Op::RTS2RTS_QP => request.run(|call| self.rts_to_rts(engine, call)),
            Op::SQERR2RTS_QP => transition!(Sqerr2rtsQpIn, SqerToRts),
            Op::SQD_RTS_QP => transition!(Sqd2rtsQpIn, SqdToRts),
            Op::QP_2ERR => request.run(|call| self.qp_to_error(engine, call)),
            Op::QP_2RST => request.run(|call| self.qp_to_reset(engine, call)),

            Op::CREATE_RMP => request.run(|call| self.create_rmp(engine, call)),
            Op::QUERY_RMP => request.run(|call| self.query_rmp(engine, call)),
            Op::MODIFY_RMP => request.run(|call| self.modify_rmp(engine, call)),
            Op::DESTROY_RMP => request.run(|call| self.destroy_rmp(engine, call)),
            Op::CREATE_DCT => request.run(|call| self.create_dct(engine, call)),
            Op::QUERY_DCT => request.run(|call| self.query_dct(engine, call)),
            Op::DRAIN_DCT => request.run(|call| self.drain_dct(engine, call)),
            Op::DESTROY_DCT => request.run(|call| self.destroy_dct(engine, call)),

            Op::ALLOC_XRCD => request.run(|call| self.alloc_xrcd(call)),
            Op::DEALLOC_XRCD => request.run(|call| self.dealloc_xrcd(call)),
            Op::CREATE_XRC_SRQ => request.run(|call| self.create_xrc_srq(engine, call)),
            Op::QUERY_XRC_SRQ => request.run(|call| self.query_xrc_srq(engine, call)),
            Op::ARM_XRC_SRQ => request.run(|call| self.arm_xrc_srq(engine, call)),
            Op::DESTROY_XRC_SRQ => request.run(|call| self.destroy_xrc_srq(engine, call)),
            Op::ATTACH_TO_MCG => request.run(|call| self.attach_to_mcg(engine, call)),
            Op::DETACH_FROM_MCG => request.run(|call| self.detach_from_mcg(engine, call)),

            Op::QUERY_HCA_VPORT_CONTEXT => request.run(|call| self.query_hca_vport(engine, call)),
            Op::MODIFY_HCA_VPORT_CONTEXT => request.run(|call| self.modify_hca_vport(engine, call)),
            Op::QUERY_HCA_VPORT_GID => request.run(|call| self.query_gids(engine, call)),
            Op::QUERY_HCA_VPORT_PKEY => request.run(|call| self.query_pkeys(engine, call)),
            Op::QUERY_NIC_VPORT_CONTEXT => request.run(|call| self.query_nic_vport(engine, call)),
            Op::MODIFY_NIC_VPORT_CONTEXT => request.run(|call| self.modify_nic_vport(engine, call)),
            Op::QUERY_VPORT_STATE => request.run(|call| self.query_vport_state(engine, call)),
            Op::MODIFY_VPORT_STATE => request.run(|call| self.modify_vport_state(engine, call)),
            Op::SET_L2_TABLE_ENTRY => request.run(|call| self.set_l2_entry(engine, call)),
            Op::DELETE_L2_TABLE_ENTRY => request.run(|call| self.delete_l2_entry(engine, call)),
            Op::QUERY_LAG => request.run(|call| self.query_lag(call)),
            Op::SET_ROCE_ADDRESS => request.run(|call| self.set_roce_address(engine, call)),
            Op::QUERY_ROCE_ADDRESS => request.run(|call| self.query_roce_address(engine, call)),
            Op::ACCESS_REG => request.run(|call| self.access_register(engine, call)),

            _ => self.stock_command(engine, opcode, request),
        }
    }
}
