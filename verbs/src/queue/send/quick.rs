//! The commonest requests: on a connection, and with one buffer.
//!
//! There is one instance of this code for each opcode, which so has few branches and saves few registers.

use mlx5::{Inline, MAX_MESSAGE, raw};
use mlx5_prm::FenceMode;

use super::{Sender, Work};
use crate::abi::*;

/// It takes the opcodes below this.
pub(super) const OPCODES: usize = IBV_WR_ATOMIC_FETCH_AND_ADD as usize + 1;

/// The instances of a function, in the order of their opcodes.
macro_rules! for_each_opcode {
    ($function:ident $(, $more:expr)?) => {
        [
            $function::<0 $(, $more)?>,
            $function::<1 $(, $more)?>,
            $function::<2 $(, $more)?>,
            $function::<3 $(, $more)?>,
            $function::<4 $(, $more)?>,
            $function::<5 $(, $more)?>,
            $function::<6 $(, $more)?>,
        ]
    };
}
pub(super) use for_each_opcode;

/// All that decides a request's way, in a byte. From the low end, that has four of verbs' flags, one more
/// than the opcode in three bits, and a bit that bars the quick way.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) struct Shape(pub(super) u8);

impl Shape {
    pub(super) const COUNT: usize = 1 << u8::BITS;
    /// No request.
    pub(super) const NONE: Self = Self(0);
    /// A request that no shape describes.
    pub(super) const OTHER: Self = Self(Self::BARRED);

    const FLAGS: u32 = IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE;
    const OPCODE_SHIFT: u32 = Self::FLAGS.count_ones();
    const BARRED: u8 = 1 << (u8::BITS - 1);

    pub(super) fn new(opcode: usize, flags: u32, is_barred: bool) -> Self {
        let barred = if is_barred { Self::BARRED } else { 0 };
        Self((opcode as u8 + 1) << Self::OPCODE_SHIFT | flags as u8 | barred)
    }

    pub(super) const fn opcode(self) -> Option<u32> {
        ((self.0 & !Self::BARRED) as u32 >> Self::OPCODE_SHIFT).checked_sub(1)
    }

    pub(super) const fn flags(self) -> u32 {
        self.0 as u32 & Self::FLAGS
    }

    #[inline(always)]
    pub(super) const fn is_barred(self) -> bool {
        self.0 & Self::BARRED != 0
    }

    /// Whether it is neither barred, fenced nor solicited. Such requests have code of their own.
    #[inline(always)]
    pub(super) const fn is_plain(self) -> bool {
        self.0 & (Self::BARRED | (IBV_SEND_FENCE | IBV_SEND_SOLICITED) as u8) == 0
    }
}

impl Sender {
    /// For an opcode below [`OPCODES`].
    #[inline(always)]
    pub(super) fn shape(&self, opcode: u32, flags: u32) -> Shape {
        Shape(self.shapes[opcode as usize].0 | (flags & Shape::FLAGS) as u8)
    }

    #[inline(always)]
    fn admit<'a>(&self, given: &'a ibv_send_wr, opcode: u32, flags: u32) -> Option<Work<'a>> {
        self.has_room().then_some(Work { given, opcode, flags, fence: FenceMode::NONE })
    }

    /// Writes a request with one scatter entry, whose shape is not barred and has `flags`, and says whether it could.
    ///
    /// # Safety
    ///
    /// The program answers for what the device does with the memory.
    #[inline(always)]
    pub(super) unsafe fn quick_slice<const OPCODE: u32>(
        &mut self,
        given: &ibv_send_wr,
        flags: u32,
        ibv_sge { addr, length, lkey }: ibv_sge,
    ) -> bool {
        let is_atomic = matches!(OPCODE, IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD);
        let fits = if is_atomic { length == 8 } else { (1..=MAX_MESSAGE).contains(&length.into()) };
        let Some(work) = fits.then(|| self.admit(given, OPCODE, flags)).flatten() else {
            return false;
        };
        // SAFETY: there is room, and every WQE of the queue has room for one entry.
        unsafe {
            let slice = raw::local_slice(addr, length.into(), lkey);
            match OPCODE {
                IBV_WR_RDMA_READ => self.read::<false>(work, slice),
                _ if is_atomic => self.atomic::<false>(work, slice),
                _ => return self.message::<false>(None, work, slice),
            }
        }
        true
    }

    /// The same for one piece of inline data.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `start` must be readable.
    #[inline(always)]
    pub(super) unsafe fn quick_inline<const OPCODE: u32>(
        &mut self,
        given: &ibv_send_wr,
        flags: u32,
        start: *const u8,
        len: usize,
    ) -> bool {
        len.wrapping_sub(1) < self.terms.max_inline as usize
            && self.admit(given, OPCODE, flags).is_some_and(
                #[inline(always)]
                // SAFETY: there is room, and every WQE of the queue has room for so many bytes.
                |work| unsafe {
                    let bytes = std::slice::from_raw_parts(start, len);
                    self.message::<false>(None, work, Inline(bytes))
                },
            )
    }
}
