//! The lists of `ibv_post_send`.

use std::ffi::c_int;

use super::Sender;
use super::quick::{OPCODES, for_each_opcode};
use crate::abi::{IBV_SEND_INLINE, IBV_SEND_SIGNALED, ibv_send_wr};
use crate::boundary::{Errno, Failure};
use crate::queue::receive::blame;

/// Writes a request of the list, which must be as the manual page says. It gives 0 or an `errno`, which
/// unlike a `Result` lets one way jump to the next.
type Way = unsafe extern "C" fn(&mut Sender, &ibv_send_wr) -> c_int;

impl Sender {
    /// Posts a list of requests.
    ///
    /// # Safety
    ///
    /// The arguments must be as the manual page says.
    #[inline(always)]
    pub(crate) unsafe fn post(
        &mut self,
        mut next: *mut ibv_send_wr,
        bad: *mut *mut ibv_send_wr,
    ) -> c_int {
        static WAYS: [Way; OPCODES] = for_each_opcode!(listed);
        // SAFETY: the list and its entries are the program's to get right.
        unsafe {
            while let Some(work) = next.as_ref() {
                let way = WAYS.get(work.opcode as usize).copied().unwrap_or(listed_any);
                if let errno @ 1.. = way(self, work) {
                    self.ring.ring();
                    return blame(Err(Errno::from_raw_os_error(errno).into()), next, bad);
                }
                next = work.next;
            }
        }
        self.ring.ring();
        0
    }
}

/// A [`Way`] for requests with this opcode.
unsafe extern "C" fn listed<const OPCODE: u32>(sender: &mut Sender, work: &ibv_send_wr) -> c_int {
    let shape = sender.shape(OPCODE, work.send_flags);
    // SAFETY: the request is as the manual page says.
    unsafe {
        if work.num_sge != 1 {
            listed_any(sender, work)
        } else if !shape.is_plain() {
            listed_flagged::<OPCODE>(sender, work)
        } else if shape.flags() & IBV_SEND_INLINE != 0 {
            listed_inline::<OPCODE>(sender, work, shape.flags() & IBV_SEND_SIGNALED)
        } else {
            with_one::<OPCODE>(sender, work, shape.flags() & IBV_SEND_SIGNALED)
        }
    }
}

/// The same for a plain request with one piece of inline data.
#[inline(never)]
unsafe extern "C" fn listed_inline<const OPCODE: u32>(
    sender: &mut Sender,
    work: &ibv_send_wr,
    flags: u32,
) -> c_int {
    // SAFETY: the request is as the manual page says.
    unsafe { with_one::<OPCODE>(sender, work, flags & IBV_SEND_SIGNALED | IBV_SEND_INLINE) }
}

/// The same for one entry and any flags.
#[inline(never)]
unsafe extern "C" fn listed_flagged<const OPCODE: u32>(
    sender: &mut Sender,
    work: &ibv_send_wr,
) -> c_int {
    // SAFETY: the request is as the manual page says.
    unsafe {
        match sender.shape(OPCODE, work.send_flags) {
            shape if shape.is_barred() => listed_any(sender, work),
            shape => with_one::<OPCODE>(sender, work, shape.flags()),
        }
    }
}

/// Writes a request that has one entry, and a shape with these flags that is not barred.
#[inline(always)]
unsafe fn with_one<const OPCODE: u32>(
    sender: &mut Sender,
    work: &ibv_send_wr,
    flags: u32,
) -> c_int {
    // SAFETY: the request is as the manual page says.
    unsafe {
        let entry = *work.sg_list;
        let is_written = match flags & IBV_SEND_INLINE {
            0 => sender.quick_slice::<OPCODE>(work, flags, entry),
            _ => sender.quick_inline::<OPCODE>(work, flags, entry.addr as _, entry.length as _),
        };
        if is_written { 0 } else { listed_any(sender, work) }
    }
}

/// The same for any request.
#[inline(never)]
unsafe extern "C" fn listed_any(sender: &mut Sender, work: &ibv_send_wr) -> c_int {
    // SAFETY: the request is as the manual page says.
    unsafe { sender.push_listed(work) }.map_or_else(Failure::raise, |()| 0)
}
