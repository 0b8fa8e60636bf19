//! The objects that the program holds, by the addresses that it knows them by.
//!
//! The control path looks every pointer up here, so a null, stale or foreign one is an error. An
//! object keeps what it uses by an `Arc`, and cannot be destroyed while another keeps it.

use std::any::Any;
use std::cell::{Cell, UnsafeCell};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once};
use std::{fmt, mem, process};

use crate::abi::ibv_context;
use crate::boundary::{Errno, Result, lock, refuse};
use crate::host;

/// The structure that the program sees of an object, and may write.
#[repr(transparent)]
pub(crate) struct Public<C>(UnsafeCell<C>);

// SAFETY: it gives out only its address, and verbs says who may use which field when.
unsafe impl<C> Send for Public<C> {}
// SAFETY: as for `Send`.
unsafe impl<C> Sync for Public<C> {}

impl<C> Public<C> {
    pub(crate) fn new(structure: C) -> Self {
        Self(structure.into())
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> *mut C {
        self.0.get()
    }
}

/// Something that a verb creates.
pub(crate) trait Object: Any + Send + Sync {
    /// What the program has a pointer to.
    type C;
    /// What messages call it.
    const KIND: &'static str;

    fn public(&self) -> *mut Self::C;

    /// What stands for it in a child of `fork`.
    fn heir(&self) -> Result<Arc<Self>> {
        Err(mlx5::Error::Forked.into())
    }

    /// Refuses to be destroyed, for another reason than that an object uses it.
    fn check_idle(&self) -> Result {
        Ok(())
    }

    /// Stops its events. If `patiently`, waits until the program has acknowledged those it took.
    fn retire(&self, _patiently: bool) {}
}

type Erased = dyn Any + Send + Sync;

struct Entry {
    object: Arc<Erased>,
    retire: fn(&Erased),
    context: usize,
    process: u32,
    /// Grows with the time of creation.
    serial: u32,
}

impl Entry {
    fn new<T: Object>(context: usize, object: Arc<T>) -> Self {
        let retire =
            |object: &Erased| _ = object.downcast_ref().inspect(|it: &&T| it.retire(false));
        Self { object, retire, context, process: process::id(), serial: next_handle() }
    }
}

type Objects = MutexGuard<'static, BTreeMap<usize, Entry>>;

/// Locks the table. A child of `fork` needs it too, so a thread that forks holds the lock meanwhile.
fn objects() -> Objects {
    static OBJECTS: Mutex<BTreeMap<usize, Entry>> = Mutex::new(BTreeMap::new());
    static HANDLERS: Once = Once::new();
    thread_local!(static WHILE_FORKING: Cell<Option<Objects>> = const { Cell::new(None) });

    extern "C" fn before() {
        _ = WHILE_FORKING.try_with(|held| held.set(Some(lock(&OBJECTS))));
    }
    extern "C" fn after() {
        _ = WHILE_FORKING.try_with(Cell::take);
    }
    HANDLERS.call_once(|| {
        // SAFETY: a preloaded library is never unloaded, so the handlers stay.
        unsafe { libc::pthread_atfork(Some(before), Some(after), Some(after)) };
    });
    lock(&OBJECTS)
}

/// A number for an object's `handle`.
pub(crate) fn next_handle() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Hands an object of `context` to the program.
pub(crate) fn enter<T: Object>(context: *mut ibv_context, object: impl Into<Arc<T>>) -> *mut T::C {
    let object: Arc<T> = object.into();
    let public = object.public();
    if public.addr() != context.addr() {
        host::made(T::KIND);
    }
    objects().insert(public.addr(), Entry::new(context.addr(), object));
    public
}

fn unknown<T: Object>(public: *mut T::C) -> impl fmt::Display {
    fmt::from_fn(move |f| write!(f, "{public:p} is no {}, or has been destroyed", T::KIND))
}

/// The object that the program means.
pub(crate) fn find<T: Object>(public: *mut T::C) -> Result<Arc<T>> {
    let found = objects().get(&public.addr()).map(|it| (it.object.clone(), it.process));
    match found.and_then(|(object, process)| Some((object.downcast::<T>().ok()?, process))) {
        Some((object, maker)) if maker == process::id() => Ok(object),
        Some((inherited, _)) => inherited.heir().inspect(|heir| {
            // The program may know the heir by either address.
            let entry = || Entry::new(heir.public().addr(), heir.clone());
            let mut objects = objects();
            mem::forget(objects.insert(public.addr(), entry()));
            objects.insert(heir.public().addr(), entry());
        }),
        None if public.is_null() => Err(Errno::INVAL.into()),
        None => Err(refuse(Errno::INVAL, unknown::<T>(public))),
    }
}

/// The same for an argument that may be null.
pub(crate) fn find_optional<T: Object>(public: *mut T::C) -> Result<Option<Arc<T>>> {
    (!public.is_null()).then(|| find(public)).transpose()
}

/// An object of this process that `is_it`. It holds no other, which would then seem to be in use.
pub(crate) fn search<T: Object>(is_it: impl Fn(&T) -> bool) -> Option<Arc<T>> {
    let (objects, process) = (objects(), process::id());
    let mut own = objects.values().filter(|entry| entry.process == process);
    own.find(|entry| entry.object.downcast_ref().is_some_and(&is_it))?
        .object
        .clone()
        .downcast()
        .ok()
}

/// Takes an object from the program, unless `check` refuses. One that a child of `fork` has
/// inherited is only forgotten, as it is the parent's and its rings are not mapped.
fn take<T: Object>(
    public: *mut T::C,
    check: impl FnOnce(&T, usize) -> Result,
) -> Result<Option<Arc<T>>> {
    let mut objects = objects();
    let entry = objects.get(&public.addr());
    let Some((entry, object)) = entry.and_then(|it| Some((it, it.object.downcast_ref()?))) else {
        return Err(refuse(Errno::INVAL, unknown::<T>(public)));
    };
    if entry.process != process::id() {
        mem::forget(objects.remove(&public.addr()));
        return Ok(None);
    }
    check(object, Arc::strong_count(&entry.object) - 1)?;
    Ok(objects.remove(&public.addr()).and_then(|entry| entry.object.downcast().ok()))
}

/// Destroys an object that nothing uses.
pub(crate) fn destroy<T: Object>(public: *mut T::C) -> Result {
    let taken = take(public, |object: &T, users| match users {
        0 => object.check_idle(),
        _ => Err(refuse(
            Errno::BUSY,
            format_args!("the {} cannot be destroyed before the objects that use it", T::KIND),
        )),
    })?;
    if let Some(object) = taken {
        object.retire(true);
        host::gone(T::KIND);
    }
    Ok(())
}

/// Destroys a context and, as the kernel would, all that is left in it.
pub(crate) fn close<T: Object<C = ibv_context>>(context: *mut ibv_context) -> Result {
    let Some(closing) = take::<T>(context, |_, _| Ok(()))? else { return Ok(()) };
    let addresses = [context.addr(), closing.public().addr()];
    let mut left =
        Vec::from_iter(objects().extract_if(.., |_, entry| addresses.contains(&entry.context)));
    left.sort_by_key(|(_, entry)| entry.serial);
    for (_, entry) in left.into_iter().rev() {
        match entry.process == process::id() {
            true => (entry.retire)(&*entry.object),
            false => mem::forget(entry),
        }
    }
    closing.retire(false);
    Ok(())
}
