//! Any request: its checks, and the ways of writing it that are not inlined.

use std::ptr::with_exposed_provenance;

use mlx5::raw::{self, SendRing};
use mlx5::{Buffers, Inline, LocalSlice, Payload, RemoteSlice, Request};
use mlx5_prm::FenceMode;
use mlx5_prm::wqe::SEGMENT_BYTES;

use super::{Sender, Work, bit};
use crate::abi::*;
use crate::address::Ah;
use crate::boundary::{Errno, Result, caught, given, lacks, refuse, require};
use crate::memory::rights;
use crate::queue::receive::{list, ordinary, with_slices};
use crate::queue::route::Kind;

/// The bytes of a request.
#[derive(Clone, Copy)]
pub(super) enum Data<'a> {
    Entries(&'a [ibv_sge]),
    Inline(&'a [u8]),
}

/// Room for the inline data of any WQE.
pub(super) type Gathered = [std::mem::MaybeUninit<u8>; SendRing::MAX_SEGMENTS * SEGMENT_BYTES];

impl Sender {
    /// Writes a request of `ibv_post_send`.
    ///
    /// # Safety
    ///
    /// It must be as the manual page says.
    pub(super) unsafe fn push_listed(&mut self, work: &ibv_send_wr) -> Result {
        // SAFETY: the entries, and inline data, are the program's to get right.
        caught(|| unsafe {
            if matches!(work.opcode, IBV_WR_BIND_MW | IBV_WR_LOCAL_INV) {
                return self.push_any(work, Data::Entries(&[]));
            }
            let entries = list(work.sg_list, work.num_sge)?;
            if work.send_flags & IBV_SEND_INLINE == 0 {
                return self.push_any(work, Data::Entries(entries));
            }
            self.check_entries(entries.len())?;
            let piece =
                |it: &ibv_sge| (with_exposed_provenance(it.addr as usize), it.length as usize);
            let mut room = [std::mem::MaybeUninit::uninit(); _];
            let bytes = self.gather(entries.iter().map(piece), &mut room)?;
            self.push_any(work, Data::Inline(bytes))
        })
    }

    /// Joins pieces of inline data.
    ///
    /// # Safety
    ///
    /// Each piece must be readable.
    pub(super) unsafe fn gather<'a>(
        &self,
        pieces: impl Iterator<Item = (*const u8, usize)>,
        room: &'a mut Gathered,
    ) -> Result<&'a [u8]> {
        let (most, mut filled) = (self.terms.max_inline as usize, 0);
        for (start, len) in pieces {
            if len > most - filled {
                let why = format_args!("a request has more inline data than its QP's {most} bytes");
                return Err(refuse(Errno::NOMEM, why));
            }
            // SAFETY: the piece is readable.
            room[filled..][..len].write_copy_of_slice(unsafe { list(start, len) }?);
            filled += len;
        }
        // SAFETY: that many have been written.
        Ok(unsafe { room[..filled].assume_init_ref() })
    }

    /// libmlx5 gives `ENOMEM` here, as it does for a full queue.
    fn check_entries(&self, count: usize) -> Result {
        match self.terms.max_sge as usize {
            most if count <= most => Ok(()),
            most => Err(refuse(
                Errno::NOMEM,
                format_args!("a request has {count} scatter entries, and its QP takes {most}"),
            )),
        }
    }

    /// Checks a request, and writes it.
    ///
    /// # Safety
    ///
    /// What it points to must be alive, and inline data must be within the queue's limit.
    #[inline(never)]
    pub(super) unsafe fn push_any(&mut self, work: &ibv_send_wr, data: Data<'_>) -> Result {
        let opcode = work.opcode;
        require(self.is_open, "a request was posted to a QP that has not reached the RTS state")?;
        require(
            opcode < u32::BITS && self.terms.opcodes & bit(opcode) != 0,
            format_args!("a request has the opcode {opcode}, which its QP cannot take"),
        )?;
        if !self.has_room() {
            return Err(Errno::NOMEM.into());
        }
        let flags = work.send_flags | self.terms.always;
        let work = Work { given: work, opcode, flags, fence: self.progress.fence };
        // SAFETY: there is room, and the sizes are checked before each WQE is written.
        unsafe {
            match (opcode, self.terms.qp_type) {
                (IBV_WR_BIND_MW | IBV_WR_LOCAL_INV, _) => self.change_key(work),
                (_, IBV_QPT_XRC_SEND) => self.with_data::<true>(work, data),
                _ => self.with_data::<false>(work, data),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Sender::push_any`]; and the queue must have room.
    unsafe fn with_data<const XRC: bool>(&mut self, work: Work<'_>, data: Data<'_>) -> Result {
        // SAFETY: as the caller has it; and the entries are counted first.
        unsafe {
            match data {
                Data::Inline(bytes) => self.any_message::<XRC>(work, Inline(bytes)),
                Data::Entries(entries) => {
                    self.check_entries(entries.len())?;
                    if let [entry] = entries
                        && let Some(slice) = ordinary(entry)
                    {
                        return self.transfer::<XRC>(work, slice, Some(slice));
                    }
                    with_slices(entries, |slices| self.transfer::<XRC>(work, slices, None))
                }
            }
        }
    }

    /// `only` is the one slice, if there is just one.
    ///
    /// # Safety
    ///
    /// As for [`Sender::push`].
    unsafe fn transfer<const XRC: bool>(
        &mut self,
        work: Work<'_>,
        slices: impl Buffers,
        only: Option<LocalSlice>,
    ) -> Result {
        // SAFETY: as the caller has it.
        unsafe {
            match work.opcode {
                IBV_WR_RDMA_READ => self.read::<XRC>(work, slices),
                IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
                    // libmlx5 gives the device 8 bytes, whatever the entry says.
                    let Some(result) = only else {
                        return Err(refuse(
                            Errno::INVAL,
                            "an atomic needs one scatter entry for its result",
                        ));
                    };
                    self.atomic::<XRC>(work, raw::local_slice(result.address(), 8, result.key()));
                }
                _ => return self.any_message::<XRC>(work, slices),
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Sender::push`]; and an address handle must be null or alive.
    unsafe fn any_message<const XRC: bool>(
        &mut self,
        work: Work<'_>,
        payload: impl Payload,
    ) -> Result {
        // SAFETY: as the caller has it.
        unsafe {
            // The code is much shorter where it is known whether there is an address.
            if !XRC && self.terms.qp_type == IBV_QPT_UD {
                let to = Ah::vector(work.given.wr.ud)
                    .ok_or_else(|| refuse(Errno::INVAL, "a datagram has no address handle"))?;
                let opcode =
                    if work.opcode == IBV_WR_SEND { IBV_WR_SEND } else { IBV_WR_SEND_WITH_IMM };
                self.message::<false>(Some(&to), Work { opcode, ..work }, payload);
                return Ok(());
            }
            if work.opcode == IBV_WR_SEND_WITH_INV {
                let request =
                    Request::send_invalidate(payload, RemoteSlice::new(0, 0, work.given.imm_data));
                self.push::<XRC>(None, work, request, Kind::new(IBV_WC_SEND, 0));
                return Ok(());
            }
            require(
                self.message::<XRC>(None, work, payload),
                "a read or an atomic cannot be inline",
            )
        }
    }

    /// # Safety
    ///
    /// As for [`Sender::push`]; and a window and a region must be null or alive.
    unsafe fn change_key(&mut self, work: Work<'_>) -> Result {
        const LONGEST_BINDING: u64 = 1 << 31;

        let bound = Kind::new(IBV_WC_BIND_MW, 0);
        // SAFETY: as the caller has it. The keys are the program's, and no Rust reference is at stake.
        unsafe {
            if work.opcode == IBV_WR_LOCAL_INV {
                let kind = Kind::new(IBV_WC_LOCAL_INV, 0);
                self.push::<false>(None, work, raw::invalidate(work.given.imm_data), kind);
            } else if work.given.bind_mw.bind_info.length == 0 {
                let window = given(work.given.bind_mw.mw.as_ref())?;
                self.push::<false>(None, work, raw::invalidate(window.rkey), bound);
            } else {
                let BindMw { mw, rkey, bind_info } = work.given.bind_mw;
                let ibv_mw_bind_info { mr, addr, length, mw_access_flags } = bind_info;
                let (window, region) = (given(mw.as_ref())?, given(mr.as_ref())?);
                if length > LONGEST_BINDING {
                    return Err(lacks("a window of more than 2 GiB"));
                }
                let start = if mw_access_flags & IBV_ACCESS_ZERO_BASED != 0 { 0 } else { addr };
                let (memory, access) =
                    (raw::local_slice(addr, length, region.lkey), rights(mw_access_flags));
                if window.kind == IBV_MW_TYPE_2 {
                    let view = RemoteSlice::new(start, length, rkey);
                    self.push::<false>(
                        None,
                        work,
                        raw::bind(window.rkey, view, memory, access),
                        bound,
                    );
                } else {
                    let view = raw::local_slice(start, length, rkey);
                    self.push::<false>(None, work, raw::map(view, &[memory], access), bound);
                }
            }
        }
        self.set_fence(FenceMode::INITIATOR_SMALL);
        Ok(())
    }
}
