//! Memory on the card.

use std::sync::Arc;

use mlx5::DeviceMemory;

use crate::abi::*;
use crate::boundary::{Errno, Result, lacks, refuse, require};
use crate::context::Context;
use crate::registry::{self, Object, Public};

#[repr(C)]
pub(crate) struct Dm {
    public: Public<ibv_dm>,
    /// Entries that later releases add stay null.
    _later: [usize; 4],
    pub(crate) memory: DeviceMemory,
    /// What was asked for; the card may have given more.
    len: u64,
    pub(crate) handle: u32,
    pub(crate) context: Arc<Context>,
}

impl Dm {
    /// `table` has the functions that copy.
    pub(crate) fn new(
        context: Arc<Context>,
        attr: &ibv_alloc_dm_attr,
        table: ibv_dm,
    ) -> Result<Self> {
        /// The card's own blocks have 64 bytes.
        const LOG_ALIGNMENT: u32 = 6;

        context.device.caps().require(mlx5::Feature::DeviceMemory)?;
        let most = context.device.caps().device_memory().max_memic_size() as usize;
        require(attr.comp_mask == 0, "device memory's `comp_mask` has an unknown bit")?;
        require(
            (1..=most).contains(&attr.length),
            format_args!("device memory has from 1 to {most} bytes"),
        )?;
        if attr.log_align_req > LOG_ALIGNMENT {
            return Err(lacks("aligning device memory to more than 64 bytes"));
        }
        let memory =
            DeviceMemory::new(&context.device, attr.length.next_multiple_of(size_of::<u32>()))?;
        Ok(Self::over(context, memory, attr.length as u64, registry::next_handle(), table))
    }

    /// Another handle to the same memory, for a context that was imported from this one's.
    pub(crate) fn import(&self, context: Arc<Context>, table: ibv_dm) -> Self {
        Self::over(context, self.memory.clone(), self.len, self.handle, table)
    }

    fn over(
        context: Arc<Context>,
        memory: DeviceMemory,
        len: u64,
        handle: u32,
        table: ibv_dm,
    ) -> Self {
        let public =
            ibv_dm { context: context.public(), comp_mask: IBV_DM_MASK_HANDLE, handle, ..table };
        Self { public: Public::new(public), _later: [0; _], memory, len, handle, context }
    }

    /// Fails with `errno` unless the range lies within it.
    pub(crate) fn check_range(&self, offset: u64, len: usize, errno: Errno) -> Result {
        if offset.checked_add(len as u64).is_some_and(|end| end <= self.len) {
            return Ok(());
        }
        Err(refuse(
            errno,
            format_args!("{len} bytes at {offset} do not lie in device memory of {}", self.len),
        ))
    }
}

impl Object for Dm {
    type C = ibv_dm;
    const KIND: &'static str = "DM";

    fn public(&self) -> *mut ibv_dm {
        self.public.get()
    }
}
