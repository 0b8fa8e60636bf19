//! The one request that a measurement repeats, and how each transport posts it.

use mlx5::{
    Dc, Destination, Inline, LocalSlice, PostError, Qp, RemoteSlice, Request, Uc, Ud, Xrc,
    XrcSrqNumber,
};

use super::plan::{AtomicType, Verb};

pub(super) struct Work {
    pub(super) verb: Verb,
    pub(super) atomic_type: AtomicType,
    pub(super) has_immediate: bool,
    pub(super) local: LocalSlice,
    pub(super) remote: RemoteSlice,
    pub(super) inline: Option<Vec<u8>>,
}

/// A queue that is ready to send, with whatever else names the other end.
pub(super) enum Sender {
    Rc(Qp),
    Uc(Qp<Uc>),
    Ud(Qp<Ud>, Destination<Ud>),
    Dc(Qp<Dc>, Destination<Dc>),
    Xrc(Qp<Xrc>, XrcSrqNumber),
}

impl Sender {
    /// Posts `work` under one doorbell, once for each cookie and whether it is signalled. Stops
    /// when the queue is full, and says how many were posted.
    #[inline]
    pub(super) fn post(
        &mut self,
        work: &Work,
        requests: impl Iterator<Item = (u64, bool)>,
    ) -> Result<u64, PostError> {
        let Work { verb, local, remote, .. } = *work;
        // Each transport's methods take only the operations that it has, so no function can be
        // generic over them. `$post` is a queue, its batch's method and the leading argument.
        macro_rules! repeat {
            (($qp:ident, $push:ident $(, $to:expr)?), $request:expr) => {{
                let (mut batch, mut posted) = ($qp.batch(), 0);
                for (cookie, signalled) in requests {
                    match batch.$push($($to,)? $request.cookie(cookie).signalled_if(signalled)) {
                        Err(PostError::Full) => break,
                        pushed => pushed?,
                    }
                    posted += 1;
                }
                Ok(posted)
            }};
        }
        macro_rules! message {
            ($post:tt, $new:ident $(, $remote:ident)?) => {
                match &work.inline {
                    Some(bytes) => message!(@ $post, Request::$new(Inline(bytes) $(, $remote)?)),
                    None => message!(@ $post, Request::$new(local $(, $remote)?)),
                }
            };
            (@ $post:tt, $request:expr) => {
                repeat!($post, if work.has_immediate { $request.immediate(0) } else { $request })
            };
        }
        macro_rules! any {
            ($post:tt) => {
                match verb {
                    Verb::Write => message!($post, write, remote),
                    Verb::Send => message!($post, send),
                    Verb::Read => repeat!($post, Request::read(local, remote)),
                    Verb::Atomic => repeat!(
                        $post,
                        match work.atomic_type {
                            AtomicType::FetchAndAdd => Request::fetch_add(local, remote, 1),
                            AtomicType::CmpAndSwap => Request::compare_swap(local, remote, 0, 0),
                        }
                    ),
                }
            };
        }
        // `Plan::check` has refused the verbs that UC and UD lack.
        match self {
            Self::Rc(qp) => any!((qp, push)),
            Self::Uc(qp) if verb == Verb::Write => message!((qp, push), write, remote),
            Self::Uc(qp) => message!((qp, push), send),
            Self::Ud(qp, to) => message!((qp, push_to, to), send),
            Self::Dc(qp, to) => any!((qp, push_to, to)),
            Self::Xrc(qp, to) => any!((qp, push_to, *to)),
        }
    }
}
