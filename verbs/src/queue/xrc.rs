//! XRC domains.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use mlx5::{Device, Feature, raw};
use mlx5_prm::{AllocXrcdIn, u24};

use crate::abi::*;
use crate::boundary::{Errno, Result, refuse, require};
use crate::context::{Context, FileIdentity, identity_of};
use crate::registry::{self, Object, Public};

/// A domain in firmware. Verbs gives a receiving QP no PD and no CQ, and a sending one no domain and
/// no CQ for receives. Firmware wants them all, so like Linux this provides some that nothing uses.
pub(super) struct Domain {
    _object: raw::Object,
    pub(super) number: u24,
    pub(super) pd: mlx5::Pd,
    pub(super) cq: mlx5::Cq,
    /// The file by which it can be opened again. While that is open, no other gets its inode.
    file: Option<(FileIdentity, OwnedFd)>,
}

impl Domain {
    pub(super) fn new(device: &Device, file: Option<(FileIdentity, OwnedFd)>) -> Result<Arc<Self>> {
        device.caps().require(Feature::Xrc)?;
        // SAFETY: a domain reaches no memory.
        let (object, made) = unsafe { raw::Object::create(device, &AllocXrcdIn::new(), &[]) }?;
        let (pd, cq) = (mlx5::Pd::new(device)?, mlx5::Cq::new(device, 1)?);
        Ok(Arc::new(Self { _object: object, number: made.xrcd(), pd, cq, file }))
    }
}

pub(crate) struct Xrcd {
    public: Public<ibv_xrcd>,
    pub(super) domain: Arc<Domain>,
    pub(super) context: Arc<Context>,
}

impl Xrcd {
    /// Opens the domain of a file, or a new one. Only this process's are found by their files.
    ///
    /// # Safety
    ///
    /// The descriptor must be -1, or stay open during the call.
    pub(crate) unsafe fn open(context: Arc<Context>, attr: &ibv_xrcd_init_attr) -> Result<Self> {
        let both = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        require(
            attr.comp_mask == both,
            "an XRC domain needs just `fd` and `oflags` in its `comp_mask`",
        )?;
        let file = match attr.fd {
            -1 => None,
            ..0 => return Err(Errno::BADF.into()),
            fd => {
                // SAFETY: it is open.
                let fd = unsafe { BorrowedFd::borrow_raw(fd) };
                Some((identity_of(fd)?, fd.try_clone_to_owned()?))
            }
        };
        let identity =
            |file: &Option<(FileIdentity, _)>| file.as_ref().map(|(identity, _)| *identity);
        let is_it = |other: &Self| {
            file.is_some()
                && identity(&other.domain.file) == identity(&file)
                && other.context.device == context.device
        };
        let domain = match registry::search(is_it) {
            Some(other) => {
                require(attr.oflags & libc::O_EXCL == 0, "the file has an XRC domain already")?;
                other.domain.clone()
            }
            None if file.is_some() && attr.oflags & libc::O_CREAT == 0 => {
                return Err(refuse(Errno::AGAIN, "the file has no XRC domain in this process"));
            }
            None => Domain::new(&context.device, file)?,
        };
        Ok(Self { public: Public::new(ibv_xrcd { context: context.public() }), domain, context })
    }
}

impl Object for Xrcd {
    type C = ibv_xrcd;
    const KIND: &'static str = "XRC domain";

    fn public(&self) -> *mut ibv_xrcd {
        self.public.get()
    }
}
