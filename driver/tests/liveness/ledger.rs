//! What has been posted to a send queue, and which completions that allows.

use std::collections::VecDeque;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Posted {
    pub(crate) cookie: u64,
    pub(crate) signalled: bool,
    pub(crate) what: &'static str,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    /// Oldest first.
    pub(crate) pending: VecDeque<Posted>,
    /// Whether an error has come since the queue was last started.
    pub(crate) has_failed: bool,
    /// Whether that error, and so every later one, had a cookie.
    is_flushing: bool,
}

impl Ledger {
    /// A completion vouches for the unsignalled requests before it. After a failure each request
    /// has an error of its own.
    pub(crate) fn complete(&mut self, cookie: u64, succeeded: bool) -> Posted {
        let at = self.pending.iter().position(|posted| posted.cookie == cookie);
        let at = at.unwrap_or_else(|| panic!("request {cookie} completed twice"));
        assert!(at == 0 || !self.is_flushing, "{:?} was not flushed", self.pending[0]);
        self.pass(at);
        let posted = self.pending.pop_front().unwrap();
        assert!(!succeeded || posted.signalled, "{posted:?} completed unasked");
        assert!(!succeeded || !self.has_failed, "{posted:?} succeeded after a failure");
        (self.has_failed, self.is_flushing) = (!succeeded, !succeeded);
        posted
    }

    /// A replaying queue hands back its last requests. Those before them have succeeded.
    pub(crate) fn take(&mut self, cookies: &[u64]) {
        self.pass(self.pending.len().checked_sub(cookies.len()).expect("too many were taken"));
        assert_eq!(Vec::from_iter(self.pending.drain(..).map(|posted| posted.cookie)), cookies);
    }

    /// The queue says that no completion is to come.
    pub(crate) fn drained(&mut self) {
        assert!(!self.is_flushing || self.pending.is_empty(), "{:?} were lost", self.pending);
        self.pass(self.pending.len());
    }

    pub(crate) fn restart(&mut self) {
        (self.has_failed, self.is_flushing) = (false, false);
    }

    /// The oldest requests have succeeded in silence.
    fn pass(&mut self, count: usize) {
        for posted in self.pending.drain(..count) {
            assert!(!posted.signalled, "{posted:?} never completed");
        }
    }
}
