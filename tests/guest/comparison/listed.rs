//! What the comparison must cover, and the differences that it may find.

use crate::Difference;

/// Purposes, and who must be seen to send them on both link layers.
pub(crate) const REQUIRED: &[(&str, &[&str])] = &[];

/// Numbers, addresses and sizes, which are the sender's choice. Only whether they are set is compared.
pub(crate) const CHOSEN: &[&str] = &[
    "uid",
    "pd",
    "qpn",
    "cqn",
    "cqn_snd",
    "cqn_rcv",
    "uar_page",
    "uar",
    "user_index",
    "dbr_addr",
    "dbr_umem_id",
    "wq_umem_id",
    "cq_umem_id",
    "mkey_umem_id",
    "umem_id",
    "mkey_index",
    "mkey_7_0",
    "start_addr",
    "len",
    "remote_qpn",
    "next_rcv_psn",
    "next_send_psn",
    "srqn_rmpn_xrqn",
    "srqn_xrqn",
    "rmpn",
    "dctn",
    "eq_number",
    "dc_access_key",
    "rgid_rip",
    "rlid",
    "rmac_47_32",
    "rmac_31_0",
    "udp_sport",
    "flow_label",
    "log_sq_size",
    "log_rq_size",
    "log_cq_size",
    "log_wq_sz",
    "log_eq_size",
    "num_of_mtt",
    "c_eqn_or_apu_element",
    "q_key",
];

/// Differences that share a reason.
pub(crate) struct Listed {
    /// Each stands for every purpose that starts with it.
    purposes: &'static [&'static str],
    /// Each stands for every path that ends with it.
    fields: &'static [(&'static str, Difference)],
    reason: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Claim {
    purposes: &'static [&'static str],
    field: &'static str,
    difference: Difference,
    reason: &'static str,
}

impl Listed {
    pub(crate) fn claims(&self) -> impl Iterator<Item = Claim> {
        let Self { purposes, fields, reason } = *self;
        fields.iter().map(move |&(field, difference)| Claim { purposes, field, difference, reason })
    }
}

impl Claim {
    pub(crate) fn covers(&self, purpose: &str, path: &str, difference: Difference) -> bool {
        self.difference == difference
            && self.purposes.iter().any(|start| purpose.starts_with(start))
            && path
                .strip_suffix(self.field)
                .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    }
}

pub(crate) const LISTED: &[Listed] = &[];
