//! Finding and reading the set of counters that the kernel shows in a port's `hw_counters`.
//!
//! No call tells its number. The kernel gives it to each verbs QP that leaves the reset state, so
//! one is made just to be queried, as UCX does.

use std::sync::Arc;
use std::{fs, io, mem, ptr};

use mlx5_prm::{QueryQpIn, u24};

use super::context::{Handle, status};
use super::object::{Kernel, Owned};
use super::{PORT, sys};
use crate::backend::sysfs::CLASS;
use crate::backend::typed;
use crate::values::{Counters, Error, Result};

/// DEVX can query only a set that it has made. The kernel's answers may be `lifespan` old.
pub(super) fn read(device: &str) -> Result<Counters> {
    Counters::by_name(|name| {
        let path = format!("{CLASS}/{device}/ports/{PORT}/hw_counters/{name}");
        let count = fs::read_to_string(&path)
            .and_then(|text| text.trim().parse::<u64>().map_err(io::Error::other));
        // The kernel adds in the sets that `rdma statistic` has bound, and so may pass 32 bits.
        count.map(|count| count as u32).map_err(Error::io(format!("read {path}")))
    })
}

pub(super) fn of_port(kernel: &Arc<Kernel>, pd: &Handle<sys::ibv_pd>) -> Result<u8> {
    let (context, api) = (&kernel.context, kernel.context.api);
    // SAFETY: `kernel` keeps the context open; a CQ needs neither a cookie nor a channel.
    let cq = unsafe { (api.ibv_create_cq)(context.get(), 1, ptr::null_mut(), ptr::null_mut(), 0) };
    let cq = Handle::new(cq).map_err(Error::io("create a verbs CQ"))?;
    // SAFETY: the CQ is new, and this is its destructor.
    let cq = unsafe { Owned::new(kernel, cq, api.ibv_destroy_cq) };
    let found = new_qp(kernel, pd, &cq.handle).and_then(|qp| {
        let found = query(kernel, &qp.handle);
        qp.destroy().and(found)
    });
    cq.destroy().and(found)
}

fn new_qp(
    kernel: &Arc<Kernel>,
    pd: &Handle<sys::ibv_pd>,
    cq: &Handle<sys::ibv_cq>,
) -> Result<Owned<sys::ibv_qp>> {
    let api = kernel.context.api;
    let mut attr = sys::ibv_qp_init_attr {
        qp_context: ptr::null_mut(),
        send_cq: cq.get(),
        recv_cq: cq.get(),
        srq: ptr::null_mut(),
        // One request and one receive, of one slice each, and no inline data.
        cap: [1, 1, 1, 1, 0],
        qp_type: sys::IBV_QPT_RC,
        sq_sig_all: 0,
    };
    // SAFETY: `of_port` borrows the domain, and destroys the QP before its CQ.
    let qp = Handle::new(unsafe { (api.ibv_create_qp)(pd.get(), &mut attr) });
    let qp = qp.map_err(Error::io("create a verbs QP"))?;
    // SAFETY: the QP is new, and this is its destructor.
    Ok(unsafe { Owned::new(kernel, qp, api.ibv_destroy_qp) })
}

fn query(kernel: &Kernel, qp: &Handle<sys::ibv_qp>) -> Result<u8> {
    let api = kernel.context.api;
    // SAFETY: zeros are a value of a structure of numbers.
    let mut attr: sys::ibv_qp_attr = unsafe { mem::zeroed() };
    (attr.qp_state, attr.port_num) = (sys::IBV_QPS_INIT, PORT);
    let mask =
        sys::IBV_QP_STATE | sys::IBV_QP_ACCESS_FLAGS | sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT;
    // SAFETY: the handle is borrowed from the `Owned` that alone destroys the QP.
    let (modified, number) =
        unsafe { ((api.ibv_modify_qp)(qp.get(), &mut attr, mask), (*qp.get()).qp_num) };
    status(modified).map_err(Error::io("initialize a verbs QP"))?;

    let run = |input, in_len, output, out_len| -> io::Result<()> {
        // SAFETY: the QP is still borrowed, and `Kernel::command` passes mailboxes of those lengths.
        status(unsafe { (api.mlx5dv_devx_qp_query)(qp.get(), input, in_len, output, out_len) })
    };
    let query = QueryQpIn::new().with_qpn(u24::extract_u32(number, 0));
    let ((), answer) = typed(&query, &[], |input, output| kernel.command(input, output, run))?;
    Ok(answer.qpc().counter_set_id())
}
