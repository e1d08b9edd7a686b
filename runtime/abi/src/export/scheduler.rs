//! The tables of placers and splitters.

use std::ffi::c_void;

use super::{guard, offer};
use crate::marshal::{put, read, read_all};
use crate::{Placer, Splitter, raw};

pub fn placer<P: Placer>(name: &[u8]) -> Option<*const c_void> {
    let table = const {
        &raw::Placer {
            size: size_of::<raw::Placer>(),
            precedence: P::PRECEDENCE,
            place: Some(place::<P>),
        }
    };
    offer(name, "placer", table)
}

pub fn splitter<P: Splitter>(name: &[u8]) -> Option<*const c_void> {
    let table = const {
        &raw::Splitter {
            size: size_of::<raw::Splitter>(),
            split: Some(split::<P>),
        }
    };
    offer(name, "splitter", table)
}

unsafe extern "C" fn place<P: Placer>(
    request: *const raw::PlaceRequest,
    grants: raw::Sink,
    again_after_ns: *mut u64,
    errors: raw::Sink,
) -> bool {
    // SAFETY: the arguments are as the ABI describes them.
    unsafe {
        guard(errors, || {
            let answer = P::place(&read(request)?)?;
            answer.grants.iter().for_each(|grant| put(grants, grant));
            if let Some(wait) = answer.again_after {
                *again_after_ns = wait.as_nanos().clamp(1, u64::MAX.into()) as u64;
            }
            Ok(())
        })
    }
}

unsafe extern "C" fn split<P: Splitter>(
    instance: *mut c_void,
    work: *const raw::Loop,
    tiers: *const *const raw::Tier,
    tier_count: usize,
    shares: raw::Sink,
    errors: raw::Sink,
) -> bool {
    // SAFETY: the arguments are as the ABI describes them.
    unsafe {
        guard(errors, || {
            let plugin = &*instance.cast::<P>();
            let answer = plugin.split(&read(work)?, &read_all(tiers, tier_count)?)?;
            answer.iter().for_each(|share| put(shares, share));
            Ok(())
        })
    }
}
