//! The statuses of verbs' completions, by number and by every name that programs print for them.

use mlx5_prm::CqeSyndrome as Syndrome;

/// One value of `enum ibv_wc_status`, which is the same as the kernel's `enum ib_wc_status`.
#[derive(Debug)]
pub(crate) struct Status {
    /// The constant's name after `IBV_WC_`.
    pub(crate) constant: &'static str,
    /// The words of libibverbs, Linux or Open MPI that nothing but RDMA is likely to print.
    pub(crate) names: &'static [&'static str],
    /// Their other words, which need some sign of RDMA beside them.
    pub(crate) vague_names: &'static [&'static str],
    /// What `mlx5_handle_error_cqe`, in libmlx5 and the kernel alike, turns into this status.
    pub(crate) syndrome: Option<Syndrome>,
}

const fn status(
    constant: &'static str,
    names: &'static [&'static str],
    vague_names: &'static [&'static str],
    syndrome: Option<Syndrome>,
) -> Status {
    Status { constant, names, vague_names, syndrome }
}

/// Indexed by number.
#[rustfmt::skip]
pub(crate) const STATUSES: &[Status] = &[
    status("success", &[], &["success"], None),
    status("loc len err", &["local length error"], &[], Some(Syndrome::LOCAL_LENGTH_ERR)),
    status("loc qp op err", &["local qp operation error"], &[], Some(Syndrome::LOCAL_QP_OP_ERR)),
    status("loc eec op err", &[], &["local ee context operation error"], None),
    status("loc prot err", &["local protection error"], &["local protocol error"], Some(Syndrome::LOCAL_PROT_ERR)),
    status("wr flush err", &["work request flushed error", "wr flushed"], &[], Some(Syndrome::WR_FLUSH_ERR)),
    status("mw bind err", &["memory management operation error", "memory bind operation error"], &["memory window bind error"], Some(Syndrome::MW_BIND_ERR)),
    status("bad resp err", &[], &["bad response error"], Some(Syndrome::BAD_RESP_ERR)),
    status("loc access err", &["local access error"], &[], Some(Syndrome::LOCAL_ACCESS_ERR)),
    status("rem inv req err", &["remote invalid request error"], &["invalid request error"], Some(Syndrome::REMOTE_INVAL_REQ_ERR)),
    status("rem access err", &["remote access error"], &[], Some(Syndrome::REMOTE_ACCESS_ERR)),
    status("rem op err", &["remote operation error"], &[], Some(Syndrome::REMOTE_OP_ERR)),
    status("retry exc err", &["transport retry counter exceeded", "transport retry count exceeded"], &["retry exceeded error"], Some(Syndrome::TRANSPORT_RETRY_EXC_ERR)),
    status("rnr retry exc err", &["rnr retry counter exceeded", "rnr retry count exceeded"], &["receiver not ready retry exceeded error"], Some(Syndrome::RNR_RETRY_EXC_ERR)),
    status("loc rdd viol err", &[], &["local rdd violation error"], None),
    status("rem inv rd req err", &[], &["remote invalid rd request", "invalid read request error"], None),
    status("rem abort err", &[], &["aborted error", "operation aborted", "remote abort error"], Some(Syndrome::REMOTE_ABORTED_ERR)),
    status("inv eecn err", &[], &["invalid ee context number", "invalid eecn error"], None),
    status("inv eec state err", &[], &["invalid ee context state", "invalid eec state error"], None),
    status("fatal err", &[], &["fatal error"], None),
    status("resp timeout err", &[], &["response timeout error"], None),
    status("general err", &[], &["general error"], None),
    status("tm err", &[], &["tm error"], None),
    status("tm rndv incomplete", &[], &["tm software rendezvous"], None),
];

/// The status of this number.
pub(crate) fn find(number: u64) -> Option<&'static Status> {
    STATUSES.get(usize::try_from(number).ok()?)
}

/// Whether public reports from real cards show this vendor syndrome with this status. That tells
/// the base of a number that is printed without `0x`.
pub(crate) fn is_usual_vendor_syndrome(status: u64, code: u64) -> bool {
    let usual: &[u64] = match find(status).and_then(|status| status.syndrome) {
        Some(Syndrome::LOCAL_LENGTH_ERR | Syndrome::LOCAL_QP_OP_ERR) => &[0x68],
        Some(Syndrome::LOCAL_PROT_ERR) => &[0x32, 0x51, 0x52, 0x53, 0x56],
        Some(Syndrome::MW_BIND_ERR) => &[0x78],
        Some(Syndrome::REMOTE_ACCESS_ERR) => &[0x88],
        Some(Syndrome::REMOTE_OP_ERR) => &[0x89],
        Some(Syndrome::TRANSPORT_RETRY_EXC_ERR) => &[0x81],
        Some(Syndrome::RNR_RETRY_EXC_ERR) => &[0x87],
        _ => &[],
    };
    usual.contains(&code)
}
