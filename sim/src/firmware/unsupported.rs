//! Fields that ask for something that the model does not do. A command that sets one is refused,
//! since a handler that never read the field would seem to have done as it asked.
//!
//! A field whose meaning depends on a capability or on other fields is checked by its handler.

use mlx5_prm::*;
use zerocopy::{FromBytes, Immutable, KnownLayout};

use crate::refusal::{Result, require};

/// Refuses unless each of the value's named fields is zero.
macro_rules! clear {
    ($value:expr, $($field:ident)+) => {{
        $(require(
            is_zero($value.$field()),
            concat!("`", stringify!($field), "` is not supported"),
        )?;)+
        Ok(())
    }};
}

fn is_zero<T: Default + PartialEq>(value: T) -> bool {
    value == T::default()
}

/// An input that is cut short is left for its handler to refuse.
fn view<C: FromBytes + Immutable + KnownLayout>(input: &[u8], check: fn(&C) -> Result) -> Result {
    C::ref_from_prefix(input).map_or(Ok(()), |(command, _)| check(command))
}

pub(super) fn check(opcode: CommandOpcode, input: &[u8]) -> Result {
    use CommandOpcode as Op;
    match opcode {
        Op::ENABLE_HCA => view(input, |it: &EnableHcaIn| clear!(it, embedded_cpu_function)),
        Op::DISABLE_HCA => view(input, |it: &DisableHcaIn| clear!(it, embedded_cpu_function)),
        Op::QUERY_PAGES => view(input, |it: &QueryPagesIn| clear!(it, embedded_cpu_function)),
        Op::MANAGE_PAGES => view(input, |it: &ManagePagesIn| clear!(it, embedded_cpu_function)),

        Op::CREATE_MKEY => view(input, |it: &CreateMkeyIn| key(it.memory_key_mkey_entry())),
        Op::CREATE_EQ => view(input, |it: &CreateEqIn| clear!(it.eq_context_entry(), ec)),
        Op::CREATE_CQ => view(input, |it: &CreateCqIn| completion_queue(it.cq_context())),
        Op::CREATE_RMP => view(input, |it: &CreateRmpIn| work_queue(it.ctx().wq())),
        Op::CREATE_DCT => view(
            input,
            |it: &CreateDctIn| clear!(it.dct_context_entry(), atomic_like_write_en free_ar dei_cfi ece),
        ),

        Op::CREATE_QP => view(input, |it: &CreateQpIn| {
            queue_pair(it.qpc())?;
            clear!(it, opt_param_mask ece)
        }),
        Op::RST2INIT_QP => view(input, |it: &Rst2initQpIn| clear!(it, ece)),
        Op::INIT2INIT_QP => view(input, |it: &Init2initQpIn| clear!(it, ece)),
        Op::INIT2RTR_QP => view(input, |it: &Init2rtrQpIn| {
            path(it.qpc().primary_address_path())?;
            clear!(it, ece)
        }),
        Op::RTR2RTS_QP => view(input, |it: &Rtr2rtsQpIn| {
            clear!(it.qpc(), packet_pacing_rate_limit_index retry_mode)?;
            clear!(it, ece)
        }),
        Op::RTS2RTS_QP => view(input, |it: &Rts2rtsQpIn| clear!(it, ece)),

        Op::SET_ROCE_ADDRESS => {
            view(input, |it: &SetRoceAddressIn| clear!(it.roce_address(), vlan_valid))
        }
        Op::SET_L2_TABLE_ENTRY => {
            view(input, |it: &SetL2TableEntryIn| clear!(it, silent_mode_valid))
        }
        Op::MODIFY_NIC_VPORT_CONTEXT => view(
            input,
            |it: &ModifyNicVportContextIn| clear!(it.field_select(), disable_uc_local_lb disable_mc_local_lb min_inline change_event),
        ),
        Op::MAD_IFC => view(input, |it: &MadIfcIn| clear!(it, plane_index)),
        Op::CREATE_SQ => view(
            input,
            |it: &CreateSqIn| clear!(it.ctx(), hairpin packet_pacing_rate_limit_index qos_queue_group_id),
        ),
        Op::CREATE_RQ => view(input, |it: &CreateRqIn| clear!(it.ctx(), hairpin delay_drop_en)),
        _ => Ok(()),
    }
}

fn key(mkc: &Mkc) -> Result {
    clear!(mkc, alter_pd_to_vhca_id crossed_side_mkey crossing_target_vhca_id)?;
    clear!(mkc, bsf_octword_size sync_umr pcie_tph_en)
}

fn completion_queue(cqc: &Cqc) -> Result {
    clear!(cqc, initiator_src_dct mini_cqe_res_format_ext)
}

fn work_queue(wq: &Wq) -> Result {
    clear!(wq, end_padding_mode cd_slave hds_skip_first_sge log2_hds_buf_size shampo_enable)
}

fn queue_pair(qpc: &Qpc) -> Result {
    clear!(qpc, end_padding_mode atomic_like_write_en drain_sigerr ulp_stateless_offload_mode)?;
    clear!(qpc, isolate_vl_tc retry_mode packet_pacing_rate_limit_index)
}

fn path(ads: &Ads) -> Result {
    clear!(ads, free_ar plane_index f_dscp f_ecn f_eth_prio dei_cfi)
}
