//! Memory keys, and the addresses at which the device sees them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use mlx5_prm::{CreateMkeyIn, Mkc, Mkey};

use crate::device::{FirmwareObject, Pd, Uses};
use crate::ring::ANY_QP;
use crate::values::{Error, Result};

/// The most bytes that one entry of an indirect key covers.
pub(super) const MAX_TRANSLATION: u64 = 1 << 31;

/// Where fresh addresses start. No key at an address of the caller's reaches this far.
pub(super) const FIRST_FRESH: u64 = 1 << 60;

/// Takes `len` device addresses that this process has never used, starting `offset` past a
/// multiple of `alignment`. A slice that outlives its region therefore matches no later key, whatever its number.
///
/// They lie above every address of the CPU, where no verbs region of an adopted PD can be.
pub(super) fn fresh_address(alignment: usize, offset: u64, len: u64) -> Result<u64> {
    static NEXT: AtomicU64 = AtomicU64::new(FIRST_FRESH);

    let alignment = alignment as u64;
    let span = len.checked_add(2 * alignment);
    let start = NEXT.fetch_update(Relaxed, Relaxed, |next| next.checked_add(span?));
    let start =
        start.map_err(|_| Error::invalid(format!("no addresses are left for {len} bytes")))?;
    Ok(start.next_multiple_of(alignment) + offset % alignment)
}

/// Adds to a context what every key of `pd` has. On some cards that is relaxed ordering.
pub(crate) fn base_context(pd: &Pd, context: Mkc) -> Mkc {
    /// Makes it unlikely that a peer's stale key even passes for a live one.
    static TAG: AtomicU8 = AtomicU8::new(0);

    let relaxed_only = pd.device().caps().general().mkc_order_write_after_write_ro_only();
    let context = context.with_qpn(ANY_QP).with_mkey_7_0(TAG.fetch_add(1, Relaxed));
    context.with_lr(true).with_relaxed_ordering_write(relaxed_only)
}

/// Creates the indirect key that `command` describes, and gives its value too.
pub(super) fn create(
    pd: &Pd,
    mut command: CreateMkeyIn,
    entries: &[u8],
) -> Result<(u32, FirmwareObject)> {
    let (mut uses, context) = (Uses::new(pd.device()), command.memory_key_mkey_entry_mut());
    *context = base_context(pd, *context).with_pd(uses.name(pd));
    let key = Mkey::new().with_tag(context.mkey_7_0());
    let (object, output) = uses.create(&command, entries)?;
    Ok((key.with_index(output.mkey_index()).key(), object))
}
