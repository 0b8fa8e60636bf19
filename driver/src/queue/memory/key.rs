//! Memory keys, and the addresses at which the device sees them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use mlx5_prm::{CreateMkeyIn, Mkey};

use crate::device::{FirmwareObject, Pd, Uses};
use crate::ring::ANY_QP;
use crate::values::{Error, Result};

/// The most bytes that one entry of an indirect key covers.
pub(super) const MAX_TRANSLATION: u64 = 1 << 31;

/// Takes `len` device addresses that this process has never used, starting `offset` past a
/// multiple of `alignment`. A slice that outlives its region therefore matches no later key, whatever its number.
///
/// They lie above every address of the CPU, where no verbs region of an adopted PD can be.
pub(super) fn fresh_address(alignment: usize, offset: u64, len: u64) -> Result<u64> {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 60);

    let alignment = alignment as u64;
    let span = len.checked_add(2 * alignment);
    let start = NEXT.fetch_update(Relaxed, Relaxed, |next| next.checked_add(span?));
    let start =
        start.map_err(|_| Error::invalid(format!("no addresses are left for {len} bytes")))?;
    Ok(start.next_multiple_of(alignment) + offset % alignment)
}

/// A memory key. Dropping it ends all access through it.
#[derive(Debug)]
pub(super) struct Key {
    pub(super) value: u32,
    _object: FirmwareObject,
}

impl Key {
    /// Creates the key that `command` describes, in `pd` and readable locally.
    pub(super) fn new(
        pd: &Pd,
        mut uses: Uses<'_>,
        mut command: CreateMkeyIn,
        entries: &[u8],
    ) -> Result<Self> {
        /// Makes it unlikely that a peer's stale key even passes for a live one.
        static TAG: AtomicU8 = AtomicU8::new(0);

        let tag = TAG.fetch_add(1, Relaxed);
        let context = command.memory_key_mkey_entry_mut();
        *context = context.with_pd(uses.name(pd)).with_qpn(ANY_QP).with_mkey_7_0(tag).with_lr(true);
        let (object, output) = uses.create(&command, entries)?;
        Ok(Self {
            value: Mkey::new().with_index(output.mkey_index()).with_tag(tag).key(),
            _object: object,
        })
    }
}
