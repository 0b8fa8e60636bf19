//! Memory windows. A send queue binds them.

use std::sync::Arc;

use mlx5::raw;

use super::Pd;
use crate::abi::{IBV_MW_TYPE_1, IBV_MW_TYPE_2, ibv_mw};
use crate::boundary::{Result, require};
use crate::registry::{self, Object, Public};

pub(crate) struct Mw {
    public: Public<ibv_mw>,
    _key: raw::Object,
    _pd: Arc<Pd>,
}

impl Mw {
    pub(crate) fn new(pd: Arc<Pd>, kind: u32) -> Result<Self> {
        require(matches!(kind, IBV_MW_TYPE_1 | IBV_MW_TYPE_2), "a window is of type 1 or 2")?;
        let (key, rkey) = raw::window(&pd.domain, kind == IBV_MW_TYPE_2)?;
        let (context, handle) = (pd.context.public(), registry::next_handle());
        let public = Public::new(ibv_mw { context, pd: pd.public(), rkey, handle, kind });
        Ok(Self { public, _key: key, _pd: pd })
    }
}

impl Object for Mw {
    type C = ibv_mw;
    const KIND: &'static str = "MW";

    fn public(&self) -> *mut ibv_mw {
        self.public.get()
    }
}
