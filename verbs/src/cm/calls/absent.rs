//! The exports of librdmacm that only fail. The real ones would crash on our ids.

use crate::boundary::{guarded, lacks};

/// Each gives -1, whatever its arguments and the width of its result.
macro_rules! absent {
    ($($what:literal: $($name:ident)*;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> isize {
            _ = guarded(|| Err::<(), _>(lacks($what))).map_err(|failure| failure.raise());
            -1
        }
    )*)*};
}

// `rpoll` and `rselect` stay the real ones, which with no rsocket only pass on to the C library.
absent! {
    "rsockets":
        rsocket rbind rlisten raccept rconnect rshutdown rclose rrecv rrecvfrom rrecvmsg rread rreadv
        rsend rsendto rsendmsg rwrite rwritev rgetpeername rgetsockname rsetsockopt rgetsockopt
        rfcntl riomap riounmap riowrite repoll_create repoll_ctl repoll_wait;
    "looking names up through an id": rdma_resolve_addrinfo rdma_query_addrinfo;
    "events of the program's own": rdma_write_cm_event;
}
