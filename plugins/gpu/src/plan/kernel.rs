//! Writing the WGSL of one dispatch.
//!
//! Sizes and strides are fields of the uniform `p` and not part of the text, so that most layers,
//! and most shapes of one layer, share a compiled shader.

use coreloom_abi::{Error, ErrorKind, Result};
use coreloom_cpu::shared::{BufferId, View};

use crate::words::shader_type;

/// A kernel that is ready to run.
pub struct Shader {
    pub source: String,
    /// The bytes of `p`, which is binding 0.
    pub parameters: Vec<u8>,
    /// The bindings after that.
    pub buffers: Vec<BufferId>,
}

#[derive(Default)]
pub struct Kernel {
    fields: String,
    code: String,
    parameters: Vec<u8>,
    buffers: Vec<BufferId>,
    has_overflowed: bool,
}

impl Kernel {
    /// Adds declarations, whose order does not matter in WGSL.
    pub fn code(&mut self, code: &str) {
        self.code += code;
        self.code.push('\n');
    }

    /// A constant of the text. Each value of it makes another shader.
    pub fn constant(&mut self, name: &str, value: impl std::fmt::Display) {
        self.code(&format!("const {name} = {value};"));
    }

    /// `p.{name}`, an `i32`.
    pub fn int(&mut self, name: &str, value: impl TryInto<i32>) {
        let value = value.try_into().ok();
        self.has_overflowed |= value.is_none();
        self.fields += &format!("{name}: i32, ");
        self.parameters.extend(value.unwrap_or(0).to_le_bytes());
    }

    /// `p.{name}`, an `f32`.
    pub fn float(&mut self, name: &str, value: f32) {
        self.fields += &format!("{name}: f32, ");
        self.parameters.extend(value.to_le_bytes());
    }

    /// Declares the array `{name}`. The view's last `inner` axes have the strides `p.{name}_0` and
    /// so on, and `{name}_at(position)` finds a row-major position among the axes before them.
    pub fn read(&mut self, name: &str, view: &View, inner: usize) {
        self.bind(name, view, inner, "read", shader_type(view.dtype));
    }

    /// As [`Kernel::read`], for a result.
    pub fn write(&mut self, name: &str, view: &View, inner: usize) {
        self.bind(name, view, inner, "read_write", shader_type(view.dtype));
    }

    /// As [`Kernel::read`], with `{name}_get(at, count)` in place of the array. That gives four
    /// floats along the last axis, from an entry that is a multiple of 4, with 0 after `count`.
    pub fn read_quads(&mut self, name: &str, view: &View, inner: usize) {
        let body = match self.bind_quads(name, view, inner, "read") {
            true => format!("if count > 0 {{ quad = {name}[at >> 2]; }}"),
            false => each_lane(name, inner, |lane, element| format!("{lane} = {element};")),
        };
        self.code(&format!(
            "fn {name}_get(at: i32, count: i32) -> vec4f {{ var quad = vec4f(); {body} return quad; }}"
        ));
    }

    /// As [`Kernel::read_quads`], with `{name}_set(at, count, quad)` for a `count` above 0.
    pub fn write_quads(&mut self, name: &str, view: &View, inner: usize) {
        let body = match self.bind_quads(name, view, inner, "read_write") {
            true => format!("{name}[at >> 2] = quad;"),
            false => each_lane(name, inner, |lane, element| format!("{element} = {lane};")),
        };
        self.code(&format!(
            "fn {name}_set(at: i32, count: i32, quad: vec4f) {{ {body} }}"
        ));
    }

    /// Tells whether the array is of whole vectors, which a GPU moves in one instruction.
    fn bind_quads(&mut self, name: &str, view: &View, inner: usize, access: &str) -> bool {
        let last = view.rank() - 1;
        let is_aligned = |axis: usize| view.shape[axis] == 1 || view.strides[axis] % 4 == 0;
        let is_whole = view.strides[last] == 1
            && view.shape[last].is_multiple_of(4)
            && view.offset % 4 == 0
            && (0..last).all(is_aligned);
        self.bind(
            name,
            view,
            inner,
            access,
            if is_whole { "vec4f" } else { "f32" },
        );
        is_whole
    }

    fn bind(&mut self, name: &str, view: &View, inner: usize, access: &str, element: &str) {
        self.buffers.push(view.buffer);
        let binding = self.buffers.len();
        self.code(&format!(
            "@group(0) @binding({binding}) var<storage, {access}> {name}: array<{element}>;"
        ));
        let outer = view.rank() - inner;
        for (axis, &stride) in view.strides[outer..].iter().enumerate() {
            self.int(&format!("{name}_{axis}"), stride);
        }
        self.int(&format!("{name}_start"), view.offset);
        let runs = runs(&view.shape[..outer], &view.strides[..outer]);
        let mut body = format!("var rest = u32(position); var at = p.{name}_start;");
        for (run, &(size, stride)) in runs.iter().enumerate().rev() {
            let (its_size, its_step) = (format!("{name}_size{run}"), format!("{name}_step{run}"));
            self.int(&its_step, stride);
            if run == 0 {
                body += &format!("at += i32(rest) * p.{its_step};");
            } else {
                self.int(&its_size, size);
                body += &format!("at += i32(rest % u32(p.{its_size})) * p.{its_step};");
                body += &format!("rest /= u32(p.{its_size});");
            }
        }
        self.code(&format!(
            "fn {name}_at(position: i32) -> i32 {{ {body} return at; }}"
        ));
    }

    pub(super) fn finish(mut self, groups: usize, threads: usize) -> Result<Shader> {
        self.int("groups", groups);
        self.constant("THREADS", threads);
        if self.has_overflowed {
            let message = "a size does not fit in the 32 bits that the GPU counts with";
            return Err(Error::of_kind(ErrorKind::OutOfMemory, message));
        }
        let common = include_str!("../shaders/common.wgsl");
        Ok(Shader {
            source: format!(
                "struct Parameters {{ {} }}\n{common}{}",
                self.fields, self.code
            ),
            parameters: self.parameters,
            buffers: self.buffers,
        })
    }
}

/// A statement for each of a quad's first `count` lanes, given the lane and its element.
fn each_lane(name: &str, inner: usize, statement: fn(&str, &str) -> String) -> String {
    let lane = |lane| {
        let element = format!("{name}[at + {lane} * p.{name}_{}]", inner - 1);
        let statement = statement(&format!("quad[{lane}]"), &element);
        format!("if count > {lane} {{ {statement} }}")
    };
    (0..4).map(lane).collect()
}

/// The fewest sizes and strides, but at least one, that reach the same elements in the same order.
/// Each one more costs a division.
fn runs(shape: &[usize], strides: &[isize]) -> Vec<(usize, isize)> {
    let mut runs: Vec<(usize, isize)> = Vec::new();
    for (&size, &stride) in shape.iter().zip(strides).filter(|axis| *axis.0 > 1) {
        match runs.last_mut() {
            Some(run) if run.1 == stride * size as isize => *run = (run.0 * size, stride),
            _ => runs.push((size, stride)),
        }
    }
    runs.resize(runs.len().max(1), (1, 0));
    runs
}
