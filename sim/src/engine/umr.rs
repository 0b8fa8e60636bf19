//! Changes to memory keys that come through the data path.

use mlx5_prm::wqe::{BLOCK_BYTES, Translations};
use mlx5_prm::{CmdHcaCap, Mkc, Mkey, UmrFreeCheck, UmrMkeyMask, WqeUmrCtrlSeg};

use super::failure::Failure;
use crate::memory::Memory;
use crate::memory::keys::{ANY_QP, Access, Buffer, User};

/// What a card's capabilities forbid a UMR to change. That the WQE then fails is inferred: Linux's
/// `umr_check_mkey_mask` never posts one.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct UmrLimits {
    atomic_is_fixed: bool,
    relaxed_only: bool,
}

impl From<&CmdHcaCap> for UmrLimits {
    fn from(caps: &CmdHcaCap) -> Self {
        Self {
            atomic_is_fixed: caps.umr_modify_atomic_disabled(),
            relaxed_only: caps.mkc_order_write_after_write_ro_only(),
        }
    }
}

impl UmrLimits {
    fn forbid(self, mask: &UmrMkeyMask, new: &Mkc) -> bool {
        // The model has no signatures.
        mask.bsf_en() && new.bsf_en()
            || self.atomic_is_fixed && mask.a()
            || self.relaxed_only && mask.relaxed_ordering_write() && !new.relaxed_ordering_write()
    }
}

/// A UMR WQE.
pub(super) struct Umr<'a> {
    pub(super) mkey: u32,
    pub(super) control: &'a WqeUmrCtrlSeg,
    pub(super) context: &'a Mkc,
    pub(super) translations: Translations<'a>,
}

impl Umr<'_> {
    /// Only the kernel's `privileged` QP may change the keys of other protection domains.
    pub(super) fn execute(
        &self,
        memory: &mut Memory,
        user: User,
        privileged: bool,
        limits: UmrLimits,
    ) -> Result<(), Failure> {
        memory.settle_all();
        let (control, mask) = (self.control, self.control.mkey_mask());
        let entries = self.entries(memory, user, privileged)?;
        let index = Mkey::new().with_key(self.mkey).index().value();
        let key = memory.keys.by_index.get_mut(index).ok_or(Failure::UMR_REFUSED)?;
        let old = key.context;
        let refused = !old.umr_en()
            || mask.en_sigerr()
            || limits.forbid(mask, self.context)
            || !privileged && (old.pd() != user.pd || mask.pd() && self.context.pd() != user.pd)
            || control.check_qpn() && ![user.qpn, ANY_QP].contains(&old.qpn())
            || control.check_free() == UmrFreeCheck::FAIL_IF_IN_USE && !old.free()
            || control.check_free() == UmrFreeCheck::FAIL_IF_FREE && old.free();
        if refused {
            return Err(Failure::UMR_REFUSED);
        }
        if !entries.is_empty() {
            let start = control.translations_start().get().get();
            let offset = if control.translation_offset_en() { start } else { 0 };
            key.set_entries(offset, &entries).ok_or(Failure::UMR_OVERFLOW)?;
        }
        merge(&mut key.context, self.context, mask);
        Ok(())
    }

    fn entries(
        &self,
        memory: &mut Memory,
        mut user: User,
        privileged: bool,
    ) -> Result<Vec<u8>, Failure> {
        let len = self.control.translations_size().get().get() as usize;
        if !len.is_multiple_of(BLOCK_BYTES) {
            return Err(Failure::UMR_UNALIGNED);
        }
        let mut entries = Vec::new();
        match self.translations {
            Translations::Inline(bytes) => entries.extend(bytes.bytes().take(len)),
            Translations::Pointer(segment) if len > 0 => {
                let buffer = Buffer::from(segment).part(0, len as u32);
                // The kernel's QP has no protection domain, and reads with the key of any.
                let index = Mkey::new().with_key(buffer.key).index().value();
                if let Some(key) = memory.keys.by_index.get(index).filter(|_| privileged) {
                    user.pd = key.context.pd();
                }
                memory
                    .read(user, Access::LocalRead, buffer, &mut entries)
                    .map_err(Failure::sending)?;
            }
            _ => {}
        }
        if entries.len() == len { Ok(entries) } else { Err(Failure::BAD_WQE) }
    }
}

/// Copies the fields that `mask` selects.
fn merge(context: &mut Mkc, new: &Mkc, mask: &UmrMkeyMask) {
    macro_rules! copy {
        ($($bit:ident: $get:ident $set:ident,)*) => {$(
            if mask.$bit() {
                context.$set(new.$get());
            }
        )*};
    }
    copy! {
        free: free set_free,
        len: len set_len,
        len: length64 set_length64,
        start_addr: start_addr set_start_addr,
        pd: pd set_pd,
        mkey: mkey_7_0 set_mkey_7_0,
        qpn: qpn set_qpn,
        en_rinval: en_rinval set_en_rinval,
        lr: lr set_lr,
        lw: lw set_lw,
        rr: rr set_rr,
        rw: rw set_rw,
        a: a set_a,
        relaxed_ordering_write: relaxed_ordering_write set_relaxed_ordering_write,
        relaxed_ordering_read: relaxed_ordering_read set_relaxed_ordering_read,
    }
    if mask.page_size() {
        context.set_log_page_size_4_0(new.log_page_size_4_0());
        if mask.page_size_5() {
            context.set_log_page_size_5(new.log_page_size_5());
        }
    }
}

/// Frees a key for a send with invalidate. Returns whether the peer may do that.
pub(super) fn invalidate(memory: &mut Memory, user: User, rkey: u32) -> bool {
    memory.settle_all();
    let name = Mkey::new().with_key(rkey);
    (memory.keys.by_index.get_mut(name.index().value()))
        .filter(|key| {
            key.context.mkey_7_0() == name.tag() && key.context.en_rinval() && key.serves(user)
        })
        .map(|key| {
            key.context.set_free(true);
            key.context.set_qpn(ANY_QP);
        })
        .is_some()
}
