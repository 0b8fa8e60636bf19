//! Starting firmware, in the order of Linux's `mlx5_function_setup`.

use mlx5_prm::zerocopy::{FromZeros, IntoBytes};
use mlx5_prm::{
    AccessRegisterIn, AccessRegisterOp, AccessRegisterOut, AtomicCaps, CapType, CmdHcaCap,
    EnableHcaIn, HcaCapUnion, InitHcaIn, Issi, Layout, Log2, Pow2, QueryHcaCapIn, QueryIssiIn,
    QueryPagesOp, RegisterHostEndianness, RegisterId, SetHcaCapIn, SetIssiIn, u2, u5,
};

use super::command::CommandQueue;
use super::pages::FirmwarePages;
use crate::values::{Error, Result};

/// The step of the command set that the layouts describe.
/// Linux's choice: every QP number allowed costs firmware pages.
const LOG_MAX_QP: Log2<u5> = Log2::new(u5::new(18));
/// `atomic_req_8B_endianness_mode`: results in the host's byte order.
const HOST_ORDER: u2 = u2::new(1);

/// Takes the function from reset to running, and gives its general capabilities.
pub(super) fn start(queue: &CommandQueue, pages: &mut FirmwarePages) -> Result<CmdHcaCap> {
    queue.run(&EnableHcaIn::new())?;
    if !queue.run(&QueryIssiIn::new())?.supported_issi().contains(Issi::V1) {
        return Err(Error::Unsupported { feature: "ISSI 1", capability: "supported_issi_dw0" });
    }
    queue.run(&SetIssiIn::new().with_current_issi(Issi::V1.raw()))?;
    pages.provide(queue, QueryPagesOp::BOOT_PAGES)?;

    let endianness = RegisterHostEndianness::new().with_he(cfg!(target_endian = "big"));
    match access_register(queue, AccessRegisterOp::WRITE, RegisterId::HOST_ENDIANNESS, endianness) {
        // A virtual function may not write it, and goes by its physical function's.
        Ok(_) | Err(Error::Command { .. }) => {}
        Err(error) => return Err(error),
    }
    choose_capabilities(queue)?;

    pages.provide(queue, QueryPagesOp::INIT_PAGES)?;
    queue.run(&InitHcaIn::new())?;
    Ok(*page(queue, CapType::GENERAL, true)?.cmd_hca_cap())
}

fn choose_capabilities(queue: &CommandQueue) -> Result<()> {
    let most = *page(queue, CapType::GENERAL, false)?.cmd_hca_cap();
    let mut general = *page(queue, CapType::GENERAL, true)?.cmd_hca_cap();
    if !general.umem_uid_0() {
        return Err(Error::Unsupported {
            feature: "umems without a kernel driver",
            capability: "umem_uid_0",
        });
    }
    general.set_cmdif_checksum(u2::new(0));
    // The whole BAR is mapped, so UARs need not follow the host's page size.
    general.set_uar_page_size(Pow2::MIN);
    general.set_log_max_qp(LOG_MAX_QP.min(most.log_max_qp()));
    general.set_dct(most.dct());
    set_page(queue, CapType::GENERAL, &general)?;

    if general.atomic() {
        let atomic = *page(queue, CapType::ATOMIC, true)?.atomic_caps();
        if atomic.supported_atomic_req_8b_endianness_mode_1() {
            // Unlike the other pages, Linux sends this one with nothing else set.
            let atomic = AtomicCaps::new().with_atomic_req_8b_endianness_mode(HOST_ORDER);
            set_page(queue, CapType::ATOMIC, &atomic)?;
        }
    }
    if general.roce() {
        let roce = *page(queue, CapType::ROCE, true)?.roce_cap();
        if !roce.sw_r_roce_src_udp_port()
            && page(queue, CapType::ROCE, false)?.roce_cap().sw_r_roce_src_udp_port()
        {
            set_page(queue, CapType::ROCE, &roce.with_sw_r_roce_src_udp_port(true))?;
        }
    }
    Ok(())
}

fn page(queue: &CommandQueue, which: CapType, current: bool) -> Result<HcaCapUnion> {
    Ok(*queue.run(&QueryHcaCapIn::new().with_cap_type(which).with_current(current))?.capability())
}

fn set_page(queue: &CommandQueue, which: CapType, values: &impl Layout) -> Result<()> {
    let mut command = SetHcaCapIn::new().with_cap_type(which);
    let values = values.as_bytes();
    command.capability_mut().as_mut_bytes()[..values.len()].copy_from_slice(values);
    queue.run(&command).map(drop)
}

pub(super) fn access_register<L: Layout>(
    queue: &CommandQueue,
    operation: AccessRegisterOp,
    id: RegisterId,
    value: L,
) -> Result<L> {
    let command = AccessRegisterIn::new().with_op_mod(operation).with_register_id(id);
    let mut output = vec![0; AccessRegisterOut::BYTES + size_of::<L>()];
    queue.execute(&[command.as_bytes(), value.as_bytes()].concat(), &mut output)?;
    let mut answer = <L as FromZeros>::new_zeroed();
    answer.as_mut_bytes().copy_from_slice(&output[AccessRegisterOut::BYTES..]);
    Ok(answer)
}
