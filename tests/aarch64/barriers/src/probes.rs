//! Uses of the data path, each compiled as a function of its own. They are never run.

use std::hint::black_box;

use mlx5::{Cq, Inline, LocalSlice, Qp, RecvQueue, RemoteSlice, Request, Srq, Transfer, Wake};

macro_rules! probes {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {
        $(
            #[inline(never)]
            fn $name($($argument: $type),*) -> bool {
                // Or two probes that compile to the same code would become one.
                black_box(stringify!($name));
                $body
            }
        )*

        /// Keeps the linker from dropping them.
        pub(crate) fn keep() {
            $(black_box($name as fn($($type),*) -> bool);)*
        }
    };
}

probes! {
    fn write(qp: &mut Qp, local: LocalSlice, remote: RemoteSlice) {
        qp.post(Request::write(local, remote).signalled()).is_ok()
    }
    fn send_inline(qp: &mut Qp, bytes: &[u8; 100]) {
        qp.post(Request::send(Inline(bytes))).is_ok()
    }
    fn batch(qp: &mut Qp, local: LocalSlice, remote: RemoteSlice) {
        qp.batch().push(Request::read(local, remote)).is_ok()
    }
    fn list(qp: &mut Qp, elements: &[Transfer]) {
        qp.put(elements.iter().copied(), 1).is_ok()
    }
    fn receive(queue: &mut RecvQueue, local: LocalSlice) {
        queue.post(local, 1).is_ok()
    }
    fn shared_receive(queue: &mut Srq, local: LocalSlice) {
        queue.post(local, 1).is_ok()
    }
    fn poll(cq: &mut Cq) {
        cq.poll().next().is_some_and(|completion| completion.is_ok_and(|c| c.byte_len() > 0))
    }
    fn end_poll(cq: &mut Cq) {
        drop(cq.poll());
        true
    }
    fn arm(cq: &mut Cq) {
        cq.arm(Wake::Any).is_ok()
    }
}
