//! XRC domains and their receive queues, without which Linux does not start. Nothing sends to them.

use mlx5_prm::{
    AllocXrcdIn, AllocXrcdOut, CreateXrcSrqIn, CreateXrcSrqOut, DeallocXrcdIn, DeallocXrcdOut,
    DestroyXrcSrqIn, DestroyXrcSrqOut, u24,
};

use crate::firmware::Firmware;
use crate::firmware::call::Call;
use crate::firmware::objects::{Kind, Uses};
use crate::refusal::{Result, require};

impl Firmware {
    pub(super) fn alloc_xrcd(&mut self, call: Call<'_, AllocXrcdIn>) -> Result<AllocXrcdOut> {
        require(self.caps.general().xrc(), "an XRC domain needs `xrc`")?;
        Ok(AllocXrcdOut::new().with_xrcd(u24::new(self.create(Kind::Xrcd, Uses::new(call.uid))?)))
    }

    pub(super) fn dealloc_xrcd(&mut self, call: Call<'_, DeallocXrcdIn>) -> Result<DeallocXrcdOut> {
        self.objects.destroy(call.uid, Kind::Xrcd, call.xrcd())?;
        Ok(DeallocXrcdOut::new())
    }

    pub(super) fn create_xrc_srq(
        &mut self,
        call: Call<'_, CreateXrcSrqIn>,
    ) -> Result<CreateXrcSrqOut> {
        let context = call.xrc_srq_context_entry();
        let fits =
            context.log_xrc_srq_size().count() <= self.caps.general().log_max_srq_sz().count();
        require(fits, "`log_xrc_srq_size` is above `log_max_srq_sz`")?;
        let mut uses = Uses::new(call.uid);
        uses.add(&self.objects, Kind::Xrcd, context.xrcd())?;
        uses.add(&self.objects, Kind::Cq, context.cqn())?;
        uses.add(&self.objects, Kind::Pd, context.pd())?;
        Ok(CreateXrcSrqOut::new().with_xrc_srqn(u24::new(self.create(Kind::XrcSrq, uses)?)))
    }

    pub(super) fn destroy_xrc_srq(
        &mut self,
        call: Call<'_, DestroyXrcSrqIn>,
    ) -> Result<DestroyXrcSrqOut> {
        self.objects.destroy(call.uid, Kind::XrcSrq, call.xrc_srqn())?;
        Ok(DestroyXrcSrqOut::new())
    }
}
