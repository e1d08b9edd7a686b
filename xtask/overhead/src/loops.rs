//! The same loops, with the same bodies, on coreloom's pool, on rayon and on OpenMP.

use std::ffi::c_void;
use std::hint::black_box;
use std::ops::Range;

use anyhow::{Result, ensure};
use coreloom::{Cost, Host};
use coreloom_kernels::{Isa, Kernels, Unary};
use rayon::iter::{IntoParallelIterator, ParallelIterator};
use serde_json::json;

use crate::microseconds;

const BLOCK: usize = 4096;
const LONGEST: usize = 16 << 20;

type Body<'a> = &'a (dyn Fn(Range<usize>) + Sync);

/// How a loop is cut.
#[derive(Clone, Copy)]
enum Cut {
    /// As the library sees fit. Only coreloom can be told the cost of a unit.
    Adaptive(Cost),
    Blocks(usize),
}

pub fn coreloom() -> Result<()> {
    let host = Host::new(r#"Host(pools: {"loops": ()})"#.parse()?)?;
    let pool = host.pool("loops")?;
    answer(|units, cut, body| {
        let ran = match cut {
            Cut::Adaptive(cost) => pool.parallel_for(units, cost, body),
            Cut::Blocks(block) => pool.parallel_for_blocks(units, block, body),
        };
        ran.expect("the pool is there");
    })
}

/// Called from the application's own thread, as the others are.
pub fn rayon() -> Result<()> {
    let halve = |units: Range<usize>| match units.start + units.len() / 2 {
        middle if middle - units.start < 1024 => (units, None),
        middle => (units.start..middle, Some(middle..units.end)),
    };
    answer(|units, cut, body| match cut {
        Cut::Adaptive(_) => rayon::iter::split(0..units, halve).for_each(body),
        Cut::Blocks(block) => (0..units.div_ceil(block))
            .into_par_iter()
            .for_each(|index| body(index * block..units.min((index + 1) * block))),
    })
}

/// Called from one of its own workers, which spares every loop a hand-over.
pub fn rayon_inside() -> Result<()> {
    rayon::scope(|_| rayon())
}

/// `library` is `openmp.c`, compiled, and `blocks` names one of its functions.
pub fn openmp(library: &str, blocks: &str) -> Result<()> {
    type Callback = unsafe extern "C" fn(*const c_void, usize, usize);
    type Loop = unsafe extern "C" fn(usize, usize, Callback, *const c_void);
    unsafe extern "C" fn call(body: *const c_void, start: usize, end: usize) {
        // SAFETY: this is the context below, and the loop has not returned.
        unsafe { (*body.cast::<Body>())(start..end) }
    }
    // OpenMP may pin this thread as it loads, and the rows count the CPUs before that.
    cpus();
    // SAFETY: it is our own file, whose functions have this type. It is never unloaded.
    let (ranges, blocks) = unsafe {
        let library = Box::leak(Box::new(libloading::Library::new(library)?));
        (
            *library.get::<Loop>("ranges")?,
            *library.get::<Loop>(blocks)?,
        )
    };
    answer(|units, cut, body| {
        let (run, block) = match cut {
            Cut::Adaptive(_) => (ranges, 0),
            Cut::Blocks(block) => (blocks, block),
        };
        // SAFETY: the context is what `call` takes.
        unsafe { run(units, block, call, (&raw const body).cast()) }
    })
}

fn cpus() -> usize {
    static COUNT: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    *COUNT.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from))
}

/// Each row's name, length and cut. The empty loops have no length.
fn rows() -> Vec<(String, Option<usize>, Cut)> {
    let mut rows = vec![
        (
            "empty, adaptive".into(),
            None,
            Cut::Adaptive(Cost::default()),
        ),
        ("empty, a block a core".into(), None, Cut::Blocks(1)),
    ];
    let adaptive = Cut::Adaptive(Cost::of(Unary::Gelu.flops() as f64, 8.0));
    for (name, cut) in [
        ("adaptive", adaptive),
        ("blocks of 4,096", Cut::Blocks(BLOCK)),
    ] {
        for len in (10..=LONGEST.ilog2()).step_by(2).map(|power| 1 << power) {
            let size = match len >> 20 {
                0 => format!("{} Ki", len >> 10),
                mebi => format!("{mebi} Mi"),
            };
            rows.push((format!("GELU {size}, {name}"), Some(len), cut));
        }
    }
    rows
}

/// Answers `null` with the rows' names, and a row's number with its time. `run` must give the
/// body disjoint ranges that cover the units.
fn answer(run: impl Fn(usize, Cut, Body)) -> Result<()> {
    let kernels = Kernels::up_to(Isa::Avx512);
    let values: Vec<f32> = (0..LONGEST)
        .map(|i| (i % 1000) as f32 / 100.0 - 4.995)
        .collect();
    let mut expected = vec![0f32; LONGEST];
    kernels.unary(Unary::Gelu, &values, &mut expected);
    let time_gelu = |len: usize, cut| {
        // Where a process's pages lie changes its time by a tenth, so each turn gets new ones.
        let (mut input, mut output) = (vec![0f32; LONGEST], vec![0f32; LONGEST]);
        input[..len].copy_from_slice(&values[..len]);
        output[..len].fill(f32::NAN);
        let start = output.as_mut_ptr().expose_provenance();
        let gelu = |units: Range<usize>| {
            let first = std::ptr::with_exposed_provenance_mut::<f32>(start);
            // SAFETY: the ranges of one loop are disjoint, and within the output.
            let part =
                unsafe { std::slice::from_raw_parts_mut(first.add(units.start), units.len()) };
            kernels.unary(Unary::Gelu, &input[units], part);
        };
        let time = microseconds(|| run(len, cut, &gelu));
        ensure!(output[..len] == expected[..len], "the loop missed units");
        Ok(time)
    };
    let (rows, cpus) = (rows(), cpus());
    println!("{{}}");
    for line in std::io::stdin().lines() {
        let row: Option<usize> = serde_json::from_str(&line?)?;
        let answer = match row.map(|row| &rows[row]) {
            None => json!({"rows": Vec::from_iter(rows.iter().map(|row| &row.0))}),
            Some(&(_, Some(len), cut)) => json!({"microseconds": time_gelu(len, cut)?}),
            Some(&(_, None, cut)) => {
                let time = microseconds(|| run(cpus, cut, &|units| _ = black_box(units)));
                json!({"microseconds": time})
            }
        };
        println!("{answer}");
    }
    Ok(())
}
