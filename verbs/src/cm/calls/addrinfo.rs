//! `rdma_getaddrinfo`, which is `getaddrinfo` in other words.
//!
//! Its results are allocated with `malloc`, as programs such as libfabric change them in place.

use std::ffi::{c_char, c_int};
use std::{mem, ptr};

use super::status;
use crate::abi::{IBV_QPT_RC, IBV_QPT_UD};
use crate::boundary::{Errno, lacks};
use crate::cm::abi::*;

/// A copy in memory from `malloc`, or null if there is nothing to copy or no memory.
///
/// # Safety
///
/// `source` is null, or has `len` bytes.
unsafe fn copied<T>(source: *const T, len: usize) -> *mut T {
    if source.is_null() || len == 0 {
        return ptr::null_mut();
    }
    // SAFETY: as the caller promises, and the copy has as many.
    unsafe {
        let copy = libc::malloc(len);
        if copy.is_null() { copy.cast() } else { libc::memcpy(copy, source.cast(), len).cast() }
    }
}

/// Fills in what a name and a service stand for. It fails with a code of `getaddrinfo`.
///
/// # Safety
///
/// Both are null or C strings.
unsafe fn look_up(
    node: *const c_char,
    service: *const c_char,
    answer: &mut rdma_addrinfo,
) -> Result<(), c_int> {
    let is_passive = answer.ai_flags & RAI_PASSIVE != 0;
    let is_datagram = match answer.ai_qp_type as u32 {
        0 => matches!(answer.ai_port_space as u32, RDMA_PS_UDP | RDMA_PS_IPOIB),
        qp_type => qp_type == IBV_QPT_UD,
    };
    let (socktype, qp_type, space) = match is_datagram {
        true => (libc::SOCK_DGRAM, IBV_QPT_UD, RDMA_PS_UDP),
        false => (libc::SOCK_STREAM, IBV_QPT_RC, RDMA_PS_TCP),
    };
    for (field, default) in [(&mut answer.ai_qp_type, qp_type), (&mut answer.ai_port_space, space)]
    {
        *field = if *field == 0 { default as c_int } else { *field };
    }
    let flags = if is_passive { libc::AI_PASSIVE } else { 0 }
        | if answer.ai_flags & RAI_NUMERICHOST != 0 { libc::AI_NUMERICHOST } else { 0 };
    // SAFETY: zeros are no hints. A list that is found has an entry, and is freed once.
    unsafe {
        let hints = libc::addrinfo {
            ai_flags: flags,
            ai_family: answer.ai_family,
            ai_socktype: socktype,
            ..mem::zeroed()
        };
        let mut list = ptr::null_mut();
        let failure = libc::getaddrinfo(node, service, &hints, &mut list);
        if failure != 0 {
            return Err(failure);
        }
        let libc::addrinfo { ai_family, ai_addr, ai_addrlen, .. } = *list;
        let found = (copied(ai_addr.cast::<sockaddr>(), ai_addrlen as usize), ai_addrlen);
        libc::freeaddrinfo(list);
        (answer.ai_flags, answer.ai_family) = (answer.ai_flags & RAI_PASSIVE, ai_family);
        match is_passive {
            true => (answer.ai_src_addr, answer.ai_src_len) = found,
            false => (answer.ai_dst_addr, answer.ai_dst_len) = found,
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
    result: Option<&mut *mut rdma_addrinfo>,
) -> c_int {
    let has_name = !node.is_null() || !service.is_null();
    let Some(result) = result.filter(|_| has_name || hints.is_some()) else {
        return status(Err(Errno::INVAL.into()));
    };
    let hints = hints.copied().unwrap_or_default();
    if hints.ai_family == libc::AF_IB {
        return status(Err(lacks("addresses of the family AF_IB")));
    }
    let rdma_addrinfo { ai_flags, ai_family, ai_qp_type, ai_port_space, .. } = hints;
    let mut answer =
        rdma_addrinfo { ai_flags, ai_family, ai_qp_type, ai_port_space, ..Default::default() };
    // SAFETY: the program gives C strings, and the lengths of the addresses in its hints.
    unsafe {
        if !has_name {
            answer.ai_dst_addr = copied(hints.ai_dst_addr, hints.ai_dst_len as usize);
            answer.ai_dst_len = hints.ai_dst_len;
        } else if let Err(failure) = look_up(node, service, &mut answer) {
            return failure;
        }
        if answer.ai_src_len == 0 {
            answer.ai_src_addr = copied(hints.ai_src_addr, hints.ai_src_len as usize);
            answer.ai_src_len = hints.ai_src_len;
        }
        *result = copied(&answer, size_of_val(&answer));
    }
    status(if result.is_null() { Err(Errno::NOMEM.into()) } else { Ok(()) })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn rdma_freeaddrinfo(mut list: *mut rdma_addrinfo) {
    // SAFETY: each entry, and all that it points to, is null or from `malloc`.
    unsafe {
        while let Some(&entry) = list.as_ref() {
            let names = [entry.ai_src_canonname.cast(), entry.ai_dst_canonname.cast()];
            let addresses = [entry.ai_src_addr.cast(), entry.ai_dst_addr.cast()];
            let parts = [names, addresses, [entry.ai_route, entry.ai_connect]];
            parts.into_iter().flatten().for_each(|part| libc::free(part));
            libc::free(mem::replace(&mut list, entry.ai_next).cast());
        }
    }
}
