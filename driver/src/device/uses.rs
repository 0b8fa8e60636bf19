//! Creating a firmware object, together with everything that must outlive it.
//!
//! A command names other things by number. The only way to such a number is [`Uses::name`], which
//! keeps the thing, and the only way to run the command is [`Uses::create`], which hands all that
//! was kept to the new object.

use std::any::Any;
use std::sync::{Arc, Mutex};

use mlx5_prm::{Command, u24};

use super::Device;
use super::object::{FirmwareObject, Held, Kept};
use crate::backend::typed;
use crate::values::{Result, lock};

/// Shows that a [`Uses`] is asking, as nothing else can make one.
#[derive(Debug)]
pub(crate) struct Holding(());

/// Something that a command can name. A clone keeps it alive.
pub(crate) trait Dependency: Any + Clone + Send + Sync {
    /// What goes into the command.
    type Name;

    fn name(&self, holding: &Holding) -> Self::Name;
}

/// A number that is good for as long as its owner lives, where the owner has no other use.
#[derive(Clone)]
pub(crate) struct Numbered {
    number: u24,
    _owner: Arc<dyn Any + Send + Sync>,
}

impl Numbered {
    pub(crate) fn new(number: u24, owner: impl Any + Send + Sync) -> Self {
        Self { number, _owner: Arc::new(owner) }
    }
}

impl Dependency for Numbered {
    type Name = u24;

    fn name(&self, _: &Holding) -> u24 {
        self.number
    }
}

/// A dependency that a later command can exchange for another, such as a CQ's ring.
#[derive(Debug, Clone)]
pub(crate) struct Exchangeable<D>(Arc<Mutex<Vec<D>>>);

impl<D: Dependency> Exchangeable<D> {
    pub(crate) fn new(first: D) -> Self {
        Self(Arc::new(vec![first].into()))
    }

    /// Whether it is certain which one the device has.
    pub(crate) fn is_settled(&self) -> bool {
        lock(&self.0).len() == 1
    }

    /// Keeps `next` as well as the present one, and gives what the command is to call it.
    pub(crate) fn offer(&self, next: &D) -> D::Name {
        lock(&self.0).push(next.clone());
        next.name(&Holding(()))
    }

    /// Lets go of the latest offer, which the device has refused.
    pub(crate) fn withdraw(&self) {
        lock(&self.0).pop();
    }

    /// Lets go of all but the latest offer, as the device has finished with them.
    pub(crate) fn settle(&self) {
        let mut kept = lock(&self.0);
        *kept = Vec::from_iter(kept.pop());
    }
}

impl<D: Dependency> Dependency for Exchangeable<D> {
    type Name = D::Name;

    fn name(&self, holding: &Holding) -> D::Name {
        lock(&self.0)[0].name(holding)
    }
}

/// What an object that is about to be created will use.
pub(crate) struct Uses<'a> {
    device: &'a Device,
    kept: Kept,
}

impl<'a> Uses<'a> {
    pub(crate) fn new(device: &'a Device) -> Self {
        Self { device, kept: Kept::new() }
    }

    pub(crate) fn device(&self) -> &'a Device {
        self.device
    }

    /// Keeps `dependency`, and gives what the command is to call it.
    pub(crate) fn name<D: Dependency>(&mut self, dependency: &D) -> D::Name {
        self.hold(dependency.clone());
        dependency.name(&Holding(()))
    }

    /// Keeps something that the command does not name, such as room in a CQ.
    pub(crate) fn hold(&mut self, unnamed: impl Any + Send + Sync) {
        self.kept.push(Box::new(unnamed));
    }

    /// Runs a command that makes an object; `tail` follows the command's layout. What was kept is
    /// dropped, in the order it came, after a successful destroy, and is leaked if that fails.
    pub(crate) fn create<C: Command>(
        self,
        command: &C,
        tail: &[u8],
    ) -> Result<(FirmwareObject, C::Output)> {
        let Self { device, mut kept } = self;
        let create = |input: &[u8], output: &mut [u8]| device.backend()?.create(input, output);
        let (raw, output) = typed(command, tail, create)?;
        kept.shrink_to_fit();
        Ok((FirmwareObject(Held::new(device, raw, kept)), output))
    }
}
