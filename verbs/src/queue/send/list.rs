//! The lists of `ibv_post_send`.

use std::ffi::c_int;

use super::Sender;
use super::quick::{OPCODES, for_each_opcode};
use crate::abi::{IBV_SEND_INLINE, ibv_send_wr};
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
    // SAFETY: the request is as the manual page says.
    unsafe {
        if work.num_sge == 1 {
            if work.send_flags & IBV_SEND_INLINE != 0 {
                return listed_inline::<OPCODE>(sender, work);
            }
            if let Some(signalled) = sender.shape(OPCODE, work.send_flags).signal(0)
                && sender.quick_slice::<OPCODE>(work, signalled, *work.sg_list)
            {
                return 0;
            }
        }
        listed_any(sender, work)
    }
}

/// The same for one piece of inline data.
#[inline(never)]
unsafe extern "C" fn listed_inline<const OPCODE: u32>(
    sender: &mut Sender,
    work: &ibv_send_wr,
) -> c_int {
    // SAFETY: the request is as the manual page says.
    unsafe {
        let entry = *work.sg_list;
        if let Some(signalled) = sender.shape(OPCODE, work.send_flags).signal(IBV_SEND_INLINE)
            && sender.quick_inline::<OPCODE>(work, signalled, entry.addr as _, entry.length as _)
        {
            return 0;
        }
        listed_any(sender, work)
    }
}

/// The same for any request.
#[inline(never)]
unsafe extern "C" fn listed_any(sender: &mut Sender, work: &ibv_send_wr) -> c_int {
    // SAFETY: the request is as the manual page says.
    unsafe { sender.push_listed(work) }.map_or_else(Failure::raise, |()| 0)
}
