//! The control path: configuration space, the initialization segment and commands.

use crate::Profile;
use crate::engine::Engine;

pub(crate) struct Firmware {}

impl Firmware {
    /// Powers on, and gives the engine its [`Settings`](crate::engine::Settings).
    pub(crate) fn new(_profile: Profile, _engine: &mut Engine) -> Self {
        Self {}
    }

    pub(crate) fn config_read(&mut self, _offset: u64, _bytes: &mut [u8]) {}

    pub(crate) fn config_write(&mut self, _engine: &mut Engine, _offset: u64, _bytes: &[u8]) {}

    pub(crate) fn bar_read(&mut self, _engine: &mut Engine, _offset: u64, _bytes: &mut [u8]) {}

    /// Every write to BAR0. Those from the first UAR page up go on to [`Engine::write_uar`].
    pub(crate) fn bar_write(&mut self, _engine: &mut Engine, _offset: u64, _bytes: &[u8]) {}

    /// A function-level reset, which includes [`Engine::reset`].
    pub(crate) fn reset(&mut self, _engine: &mut Engine) {}
}
