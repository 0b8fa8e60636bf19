//! Scatter lists: many writes or reads with one doorbell and one completion.

#![allow(unsafe_code)]

use mlx5_prm::FenceMode;

use super::Qp;
use super::sender::{Admission, Sender};
use crate::ring::op::{Class, Nop, Operation, Read, Write};
use crate::ring::{Request, Ring};
use crate::tracking::{Flags, Mark, Serial, Tracking};
use crate::values::{LocalSlice, MAX_MESSAGE, PostError, Rc, RemoteSlice};

/// One element of a scatter list: local bytes, and the remote bytes that they go to or come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Transfer {
    /// Its length is the length of the transfer.
    pub local: LocalSlice,
    /// At least as long as `local`.
    pub remote: RemoteSlice,
}

impl Transfer {
    /// Cuts a transfer of any length into elements of at most [`MAX_MESSAGE`] bytes.
    pub fn split(self) -> impl ExactSizeIterator<Item = Self> + Clone {
        let Self { local, remote } = self;
        (0..local.len.div_ceil(MAX_MESSAGE) as usize).map(move |piece| {
            let offset = piece as u64 * MAX_MESSAGE;
            Self {
                local: LocalSlice {
                    address: local.address.wrapping_add(offset),
                    len: (local.len - offset).min(MAX_MESSAGE),
                    ..local
                },
                remote: RemoteSlice {
                    address: remote.address.wrapping_add(offset),
                    len: remote.len.saturating_sub(offset),
                    ..remote
                },
            }
        })
    }

    #[inline(always)]
    pub(crate) fn write(self) -> Request<Write, LocalSlice> {
        Request::write(self.local, self.remote)
    }

    #[inline(always)]
    fn read(self) -> Request<Read, LocalSlice> {
        Request::read(self.local, self.remote)
    }
}

impl<R: Tracking> Qp<Rc, R> {
    /// Writes every element, with one doorbell and one completion, or posts none of them.
    ///
    /// The completion carries `cookie`, and on failure the first error. An empty list completes
    /// too. A [fence](Qp::fence) that is due covers all elements, but they have no order among
    /// themselves. The list may have up to [`Qp::depth`] elements.
    ///
    /// ```
    /// use mlx5::{PostError, Qp, Region, RemoteSlice, Transfer};
    ///
    /// /// Copies 4 KiB pages to the same places in the peer's cache.
    /// fn put_pages(qp: &mut Qp, ours: &Region, theirs: RemoteSlice) -> Result<(), PostError> {
    ///     let page = |n: u64| {
    ///         let (local, remote) = (ours.slice(n * 4096, 4096)?, theirs.slice(n * 4096, 4096)?);
    ///         Ok::<_, PostError>(Transfer { local, remote })
    ///     };
    ///     qp.put([page(3)?, page(17)?, page(4)?], 1)
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// [`PostError::TooLarge`] for more than [`Qp::depth`] elements, [`PostError::TooLong`] for one
    /// of more than [`MAX_MESSAGE`] bytes, and [`PostError::OutOfBounds`] for one whose remote
    /// slice is too short. [`PostError::Full`] and [`PostError::Failed`] are as for [`Qp::post`].
    #[inline(always)]
    pub fn put<I>(&mut self, elements: I, cookie: u64) -> Result<(), PostError>
    where
        I: IntoIterator<Item = Transfer, IntoIter: ExactSizeIterator>,
    {
        self.post_list(Class::Write, elements.into_iter().map(Transfer::write), Some(cookie))
    }

    /// As [`Qp::put`], but reads every element.
    ///
    /// # Errors
    ///
    /// As for [`Qp::put`].
    #[inline(always)]
    pub fn get<I>(&mut self, elements: I, cookie: u64) -> Result<(), PostError>
    where
        I: IntoIterator<Item = Transfer, IntoIter: ExactSizeIterator>,
    {
        self.post_list(Class::Fetch, elements.into_iter().map(Transfer::read), Some(cookie))
    }

    /// As [`Qp::put`], but with no doorbell or completion: the next request, for which the caller
    /// has found room, ends the list.
    pub(crate) fn put_parts(
        &mut self,
        elements: impl ExactSizeIterator<Item = Transfer>,
    ) -> Result<(), PostError> {
        self.post_list(Class::Write, elements.map(Transfer::write), None)
    }

    #[inline(always)]
    fn post_list<O: Operation>(
        &mut self,
        class: Class,
        requests: impl ExactSizeIterator<Item = Request<O, LocalSlice>>,
        cookie: Option<u64>,
    ) -> Result<(), PostError> {
        let mut tracking = self.tracking;
        let requests = requests.inspect(|request| tracking.count(class, request.payload.len));
        self.sender.post_list(class, requests, cookie).map_err(|error| self.refusal(error))?;
        self.tracking = tracking;
        Ok(())
    }
}

impl Sender {
    /// Writes the WQEs into free blocks in one pass, and only then makes them the device's. So
    /// an element that is refused, or an iterator that panics, leaves the queue as it was.
    #[inline(always)]
    fn post_list<O: Operation>(
        &mut self,
        class: Class,
        requests: impl ExactSizeIterator<Item = Request<O, LocalSlice>>,
        cookie: Option<u64>,
    ) -> Result<(), PostError> {
        let count = requests.len();
        if count as u64 > self.depth {
            return Err(PostError::TooLarge);
        }
        // `len` is the caller's word, and safety must not rest on it.
        let mut requests = requests.take(count);
        let clear = self.is_clear_for(count as u64);
        let mut admission = Admission { fence: FenceMode::NONE, after_fence: false };
        let mut completed = Serial::NONE;
        if !clear {
            completed = self.progress.completed();
            // An empty list takes a place too, for the NOP that completes it.
            let places = count.max(cookie.is_some().into()) as u64;
            if !self.has_room_until(self.posted() + places, completed, cookie.is_some()) {
                requests.try_for_each(|request| self.check(None, &request))?;
                return Err(self.refuse(places, completed));
            }
            admission = self.admission(class, FenceMode::NONE, completed);
        }

        let written = if admission.after_fence {
            self.stage(requests.map(|r| Request { op: r.op.after_fence(), ..r }))?
        } else {
            self.stage(requests)?
        };
        if written == 0 {
            let nop = cookie.map(|cookie| Request::new(Nop, ()).cookie(cookie).signalled());
            return nop.map_or(Ok(()), |nop| self.post(None, nop, Flags::NONE, Ring::Now));
        }

        let first = usize::from(self.ring.index());
        if admission.after_fence {
            let entry = self.progress.entries.at(first);
            entry.set_mark(entry.mark().with(Flags::FENCED));
        }
        self.next = self.next + written.into();
        if class == Class::Fetch {
            self.fetched = self.posted();
        }
        if let Some(cookie) = cookie {
            self.signalled = self.posted();
            let last = self.progress.entries.at(first + usize::from(written) - 1);
            last.set(last.mark().without(Flags::PART), cookie);
        }
        // SAFETY: `stage` wrote that many WQEs of one block, for which there was room.
        unsafe { self.ring.push_staged(written, admission.fence, cookie.is_some()) };
        if cookie.is_some() {
            self.ring.ring();
        }
        if !clear {
            self.take_fence(class, completed);
        }
        Ok(())
    }

    /// Writes requests, for which there must be room, past the end of what is posted.
    #[inline(always)]
    fn stage<O: Operation>(
        &mut self,
        requests: impl Iterator<Item = Request<O, LocalSlice>>,
    ) -> Result<u16, PostError> {
        let first = self.ring.index();
        let (mut index, mut mark) = (first, Mark::new(self.posted(), Flags::PART));
        for request in requests {
            self.check(None, &request)?;
            mark = mark.next();
            let place = self.ring.place_of(index);
            // SAFETY: there is an entry for each block. This one is free, and a read or write of one
            // slice needs no more.
            unsafe {
                self.progress.entries.borrow().get_scaled(place.block).set_mark(mark);
                self.ring.stage(place, &request);
            }
            index = index.wrapping_add(1);
        }
        Ok(index.wrapping_sub(first))
    }
}
