//! The data path, where a correct driver cannot take it.

mod capture;
mod clock;
mod completions;
mod copies;
mod datagrams;
mod doorbells;
mod dynamic;
mod keys;
mod link;
mod ordering;
mod receives;
mod requests;
mod retries;
mod strided;
mod subnet;
mod udp;

use mlx5_prm::CqeSyndrome;

use crate::end::{End, Wqe};

/// A change to a layout.
type Edit<T> = fn(T) -> T;
/// A request from one end to another.
type Request = fn(&End, &End) -> Wqe;
type Outcome = Option<CqeSyndrome>;

const OK: Outcome = None;
const FLUSHED: Outcome = Some(CqeSyndrome::WR_FLUSH_ERR);
const MALFORMED: Outcome = Some(CqeSyndrome::LOCAL_QP_OP_ERR);
const LENGTH: Outcome = Some(CqeSyndrome::LOCAL_LENGTH_ERR);
const PROTECTION: Outcome = Some(CqeSyndrome::LOCAL_PROT_ERR);
const REMOTE_ACCESS: Outcome = Some(CqeSyndrome::REMOTE_ACCESS_ERR);
const REMOTE_INVALID: Outcome = Some(CqeSyndrome::REMOTE_INVAL_REQ_ERR);
const REMOTE_OPERATION: Outcome = Some(CqeSyndrome::REMOTE_OP_ERR);
const RETRIES: Outcome = Some(CqeSyndrome::TRANSPORT_RETRY_EXC_ERR);

/// The end has broken one rule since the last call, and this one.
#[track_caller]
fn violated(end: &End, rule: &str) {
    let found = end.function.take_violations();
    assert!(matches!(&found[..], [only] if only.to_string().contains(rule)), "{rule}: {found:?}");
}

#[track_caller]
fn blameless(end: &End) {
    assert_eq!(end.function.take_violations(), []);
}

/// The outcomes once every timeout has passed.
fn eventually(end: &mut End) -> Vec<(u16, Outcome)> {
    while end.function.fabric().skip_to_timer() {}
    end.outcomes()
}
