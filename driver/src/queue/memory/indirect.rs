//! Keys that stand for slices of other keys.

use mlx5_prm::{AccessMode, CreateMkeyIn, Klm, Mkc, Mkey};

use super::key::{self, MAX_TRANSLATION, fresh_address};
use crate::backend::ADAPTER_PAGE;
use crate::device::{FirmwareObject, Pd, Tenancy};
use crate::ring::op::{Bind, Invalidate, Map, MapRows};
use crate::ring::{Grant, Request, Rows, translation, translation_slots};
use crate::values::{Access, Error, Feature, LocalSlice, OutOfBounds, RemoteSlice, Result};

/// The start of an indirect key's creation, with room for `entries`.
fn indirect(pd: &Pd, entries: usize) -> Result<Mkc> {
    let most = pd.device().caps().general().log_max_klm_list_size().count().min(1 << 24);
    if entries == 0 || entries as u64 > most {
        return Err(Error::key_parts(entries, most, "log_max_klm_list_size"));
    }
    let slots = translation_slots(entries) as u32;
    Ok(Mkc::new().with_access_mode(AccessMode::KLM).with_translations_octword_size(slots))
}

/// A key that stands for nothing until a request maps it.
fn unmapped(pd: &Pd, context: Mkc) -> Result<(u32, FirmwareObject)> {
    pd.device().caps().require(Feature::KeyRequests)?;
    let context = context.with_free(true).with_umr_en(true);
    key::create(pd, CreateMkeyIn::new().with_memory_key_mkey_entry(context), &[])
}

/// The key of a closed window.
pub(crate) fn window_key(pd: &Pd, peer_may_close: bool) -> Result<(u32, FirmwareObject)> {
    unmapped(pd, indirect(pd, 1)?.with_en_rinval(peer_may_close))
}

/// Checks the rights that a request is to give `key`.
fn grant(key: &Tenancy, access: Access) -> Result<Grant> {
    check_access(access)?;
    let caps = key.device().caps();
    if access.contains(Access::REMOTE_ATOMIC) {
        caps.require(Feature::AtomicKeyRequests)?;
    }
    // A key starts without the right, so it never has one that cannot be taken away.
    Ok(Grant { access, names_atomic: !caps.general().umr_modify_atomic_disabled() })
}

/// Refuses what one entry of a UMR cannot hold.
fn check_part(part: &LocalSlice) -> Result<()> {
    if part.is_empty() || part.len > MAX_TRANSLATION {
        let why = format!("a request maps parts of 1 byte to 2 GiB, and not of {}", part.len());
        return Err(Error::invalid(why));
    }
    Ok(())
}

fn check_access(access: Access) -> Result<()> {
    if access.contains(Access::RELAXED_ORDERING) {
        return Err(Error::invalid("an indirect key has the ordering of the regions under it"));
    }
    Ok(())
}

/// New addresses for `parts` laid end to end, aligned as the first part is.
fn lay_out(parts: &[LocalSlice], key: u32) -> Result<LocalSlice> {
    let len = parts.iter().fold(0u64, |sum, part| sum.saturating_add(part.len));
    let address = fresh_address(ADAPTER_PAGE, parts.first().map_or(0, |part| part.address), len)?;
    Ok(LocalSlice { address, len, key })
}

/// Slices of any regions of one protection domain, joined into one range under one key.
///
/// It does not keep those regions alive: access to a part that is gone is a protection error.
/// A part is written only if its own region allows local writes.
///
/// If it is dropped while a QP has yet to run one of its [`map`](IndirectRegion::map) requests, that
/// QP is moved to the error state. A request that is posted afterwards fails.
///
/// ```
/// use mlx5::{Access, Device, IndirectRegion, Pd, Region};
///
/// let pd = Pd::new(&Device::open("sim")?)?;
/// let head = Region::new(&pd, 4096, Access::LOCAL_WRITE)?;
/// let body = Region::new(&pd, 65536, Access::LOCAL_WRITE)?;
/// let both = IndirectRegion::new(&pd, &[head.slice(0, 64)?, body.local()], Access::REMOTE)?;
/// assert_eq!(both.remote().len(), 65600);
/// # Ok::<(), mlx5::Error>(())
/// ```
#[derive(Debug)]
pub struct IndirectRegion {
    whole: LocalSlice,
    key: IndirectKey,
}

#[derive(Debug)]
enum IndirectKey {
    /// Mapped at its creation.
    Fixed { _key: FirmwareObject },
    /// A request may map up to `capacity` parts.
    Mappable { capacity: usize, key: Tenancy },
}

impl IndirectKey {
    fn mappable(&self) -> (usize, Option<&Tenancy>) {
        match self {
            Self::Fixed { .. } => (0, None),
            Self::Mappable { capacity, key } => (*capacity, Some(key)),
        }
    }
}

impl IndirectRegion {
    /// Joins `parts` for good, by a firmware command.
    ///
    /// # Errors
    ///
    /// [`LimitExceeded`](crate::ErrorKind::LimitExceeded) for more parts than the device allows,
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) for no bytes at all or for
    /// [`Access::RELAXED_ORDERING`], [`Error::Unsupported`] if the device lacks what `access`
    /// needs, or a [device error](crate::Error#device-errors).
    pub fn new(pd: &Pd, parts: &[LocalSlice], access: Access) -> Result<Self> {
        check_access(access)?;
        access.check(pd.device().caps())?;
        let pieces = |part: &LocalSlice| part.len.div_ceil(MAX_TRANSLATION) as usize;
        let count = parts.iter().map(pieces).sum();
        let context = indirect(pd, count)?;
        let mut entries = Vec::new();
        for part in parts {
            for offset in (0..part.len).step_by(MAX_TRANSLATION as usize) {
                let piece = part.slice(offset, (part.len - offset).min(MAX_TRANSLATION))?;
                entries.push(translation(&piece));
            }
        }
        entries.resize(translation_slots(count), Klm::new());

        let whole = lay_out(parts, 0)?;
        let context =
            access.completed().grant(context).with_start_addr(whole.address).with_len(whole.len);
        let mut command = CreateMkeyIn::new().with_memory_key_mkey_entry(context);
        let entries = command.set_klms(&entries).expect("`indirect` has limited their number");
        // The padding is sent, but not counted.
        command.set_translations_octword_actual_size(count as u32);
        let (value, key) = key::create(pd, command, entries)?;
        Ok(Self {
            whole: LocalSlice { key: value, ..whole },
            key: IndirectKey::Fixed { _key: key },
        })
    }

    /// An empty region that [`IndirectRegion::map`] can give up to `parts` parts, any number of
    /// times and without a firmware command.
    ///
    /// # Errors
    ///
    /// [`LimitExceeded`](crate::ErrorKind::LimitExceeded) for more parts than the device allows,
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) for none, [`Error::Unsupported`]
    /// without [`Feature::KeyRequests`], or a [device error](crate::Error#device-errors).
    pub fn with_capacity(pd: &Pd, parts: usize) -> Result<Self> {
        let (value, key) = unmapped(pd, indirect(pd, parts)?)?;
        Ok(Self {
            whole: lay_out(&[], value)?,
            key: IndirectKey::Mappable { capacity: parts, key: Tenancy::new(key) },
        })
    }

    /// The request that makes this region stand for `parts`, for a queue with enough
    /// [`max_key_parts`](crate::QpBuilder::max_key_parts).
    ///
    /// From this call on, the region gives out slices of the new mapping. They work for requests
    /// posted after it on the same queue, and elsewhere once it has completed. Slices of the old
    /// mapping then fail, so let the requests that use them complete first.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if there are no parts or more than its
    /// [capacity](Self::with_capacity), if a part is empty or longer than 2 GiB, or for
    /// [`Access::RELAXED_ORDERING`]. [`Error::Unsupported`] for [`Access::REMOTE_ATOMIC`] without
    /// [`Feature::AtomicKeyRequests`]. The region is then as it was.
    pub fn map<'a>(
        &mut self,
        parts: &'a [LocalSlice],
        access: Access,
    ) -> Result<Request<Map<'a>, ()>> {
        let (capacity, key) = self.key.mappable();
        let count = parts.len();
        let Some(key) = key.filter(|_| (1..=capacity).contains(&count)) else {
            let why = format!("cannot map {count} parts into a region with capacity {capacity}");
            return Err(Error::invalid(why));
        };
        let grant = grant(key, access.completed())?;
        parts.iter().try_for_each(check_part)?;
        self.whole = lay_out(parts, self.whole.key)?;
        Ok(Request::new(Map { whole: self.whole, parts, grant, lease: Some(key.lease()) }, ()))
    }

    /// As [`IndirectRegion::map`], for the first row of each of `parts` in turn, then the second of
    /// each, and so on for `count` rows. However many that is, the request stays small.
    ///
    /// It counts as one part more than it has, both here and in the queue's
    /// [`max_key_parts`](crate::QpBuilder::max_key_parts).
    ///
    /// ```
    /// use mlx5::{Access, IndirectRegion, Qp, Region, RemoteSlice, Request, Rows};
    ///
    /// /// Writes the first 16 columns of a matrix of 1,000 by 256 `f32`, packed.
    /// fn put(qp: &mut Qp, key: &mut IndirectRegion, matrix: &Region, to: RemoteSlice) -> mlx5::Result<()> {
    ///     let columns = [Rows::new(matrix.local(), 16 * 4, 256 * 4)?];
    ///     qp.post(key.map_rows(&columns, 1000, Access::empty())?)?;
    ///     Ok(qp.post(Request::write(key.local(), to).signalled())?)
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// As there, and if `count` is 0 or a part has fewer rows.
    pub fn map_rows<'a>(
        &mut self,
        parts: &'a [Rows],
        count: u32,
        access: Access,
    ) -> Result<Request<MapRows<'a>, ()>> {
        let (capacity, key) = self.key.mappable();
        let Some(key) = key.filter(|_| (1..capacity).contains(&parts.len())) else {
            return Err(Error::invalid(format!(
                "cannot map the rows of {} parts into a region with capacity {capacity}, as they \
                 count as one more",
                parts.len()
            )));
        };
        if count == 0 {
            return Err(Error::at_least("the count of rows", 1));
        }
        let grant = grant(key, access.completed())?;
        parts.iter().try_for_each(|part| part.check(count))?;
        let len = Rows::round(parts).saturating_mul(count.into());
        self.whole = lay_out(&[LocalSlice { len, ..parts[0].first() }], self.whole.key)?;
        let lease = Some(key.lease());
        Ok(Request::new(MapRows { whole: self.whole, parts, count, grant, lease }, ()))
    }

    /// All of it, for requests.
    pub fn local(&self) -> LocalSlice {
        self.whole
    }

    /// `len` bytes from `offset` on, for requests.
    ///
    /// # Errors
    ///
    /// [`OutOfBounds`] if the range does not lie within the present mapping.
    pub fn slice(&self, offset: u64, len: u64) -> Result<LocalSlice, OutOfBounds> {
        self.whole.slice(offset, len)
    }

    /// All of it, for a peer's requests.
    pub fn remote(&self) -> RemoteSlice {
        RemoteSlice::new(self.whole.address, self.whole.len, self.whole.key)
    }
}

impl AsRef<LocalSlice> for IndirectRegion {
    fn as_ref(&self) -> &LocalSlice {
        &self.whole
    }
}

/// A type 2 memory window: opens part of a region to the peer of one connection, and closes it
/// again, each by a request.
///
/// Dropping it closes it. A QP that has yet to run one of its requests is moved to the error state
/// first, and a request that is posted afterwards fails.
///
/// ```
/// use mlx5::{Access, Qp, Region, RemoteSlice, Window};
///
/// fn lend(qp: &mut Qp, window: &mut Window, region: &Region) -> mlx5::Result<RemoteSlice> {
///     qp.post(window.bind(region.slice(0, 512)?, Access::REMOTE_WRITE)?)?;
///     Ok(window.remote()) // A send posted now tells the peer no sooner than the window is open.
/// }
/// ```
#[derive(Debug)]
pub struct Window {
    view: LocalSlice,
    key: Tenancy,
}

impl Window {
    /// A closed window.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] without [`Feature::KeyRequests`], or a
    /// [device error](crate::Error#device-errors).
    pub fn new(pd: &Pd) -> Result<Self> {
        let (value, key) = window_key(pd, true)?;
        Ok(Self { view: LocalSlice { address: 0, len: 0, key: value }, key: Tenancy::new(key) })
    }

    /// The request that opens the closed window onto `memory`, under a new key. Post it to the
    /// connection that is to use the window; it needs
    /// [`max_key_parts`](crate::QpBuilder::max_key_parts) of 1 or more.
    ///
    /// The window takes its new key at this call, so if the queue is full, post the same request
    /// again.
    ///
    /// The region needs no remote rights, only [`Access::LOCAL_WRITE`] if the peer is to write.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if `memory` is empty or longer than 2 GiB, or for
    /// [`Access::RELAXED_ORDERING`]. [`Error::Unsupported`] for [`Access::REMOTE_ATOMIC`] without
    /// [`Feature::AtomicKeyRequests`]. The window then keeps its key.
    pub fn bind(&mut self, memory: LocalSlice, access: Access) -> Result<Request<Bind, ()>> {
        let grant = grant(&self.key, access)?;
        check_part(&memory)?;
        let old_key = Mkey::new().with_key(self.view.key);
        let key = old_key.with_tag(old_key.tag().wrapping_add(1)).key();
        self.view = LocalSlice { key, ..memory };
        let bind = Bind {
            old_key: old_key.key(),
            window: self.view,
            memory,
            grant,
            lease: Some(self.key.lease()),
        };
        Ok(Request::new(bind, ()))
    }

    /// What the peer needs to use the latest binding.
    pub fn remote(&self) -> RemoteSlice {
        RemoteSlice::new(self.view.address, self.view.len, self.view.key)
    }

    /// The request that closes the window, for the connection that opened it. The peer can close
    /// it too, with [`Request::send_invalidate`].
    pub fn invalidate(&self) -> Request<Invalidate, ()> {
        Request::new(Invalidate { key: self.view.key, lease: Some(self.key.lease()) }, ())
    }
}
