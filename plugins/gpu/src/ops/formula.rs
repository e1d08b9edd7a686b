//! Kernels that compute each element from the inputs' elements at the same place.

use coreloom_abi::{DType, Error, Result};
use coreloom_cpu::shared::{Unary, View, broadcast_shape};

use crate::plan::{Kernel, Planner};
use crate::words::shader_type;

/// A WGSL expression of the inputs `a`, `b`, `c` and so on, and the numbers `p.alpha` and `p.beta`.
#[derive(Clone, Copy, Debug)]
pub struct Formula {
    expression: &'static str,
    numbers: [f32; 2],
}

impl Formula {
    pub const COPY: Self = Self::new("a");

    pub const fn new(expression: &'static str) -> Self {
        Self::with(expression, [0.0; 2])
    }

    pub const fn with(expression: &'static str, numbers: [f32; 2]) -> Self {
        Self {
            expression,
            numbers,
        }
    }

    pub fn of(function: Unary) -> Result<Self> {
        Ok(match function {
            _ if function == Unary::IDENTITY => Self::COPY,
            Unary::Clamp(least, most) => Self::with("bounded(a, p.alpha, p.beta)", [least, most]),
            Unary::LeakyRelu(slope) => Self::with("select(a, a * p.alpha, a < 0.0)", [slope, 0.0]),
            Unary::HardSigmoid(alpha, beta) => {
                Self::with("bounded(p.alpha * a + p.beta, 0.0, 1.0)", [alpha, beta])
            }
            Unary::HardSwish => Self::new("a * bounded(a * (1.0 / 6.0) + 0.5, 0.0, 1.0)"),
            Unary::Sigmoid => Self::new("sigmoid(a)"),
            Unary::Swish(alpha) => Self::with("a * sigmoid(p.alpha * a)", [alpha, 0.0]),
            Unary::Tanh => Self::new("safe_tanh(a)"),
            Unary::Gelu => Self::new("0.5 * a * (1.0 + erf(a * sqrt(0.5)))"),
            Unary::GeluTanh => Self::new("a * sigmoid(1.5957691 * (a + 0.044715 * a * a * a))"),
            Unary::Erf => Self::new("erf(a)"),
            Unary::Exp => Self::new("exp(a)"),
            Unary::Log => Self::new("log(a)"),
            Unary::Sqrt => Self::new("sqrt(a)"),
            Unary::Elu { alpha, gamma } => Self::with(
                "p.beta * select(a, p.alpha * (exp(a) - 1.0), a < 0.0)",
                [alpha, gamma],
            ),
            Unary::Softplus => Self::new("softplus(a)"),
            Unary::Mish => Self::new("a * safe_tanh(softplus(a))"),
            Unary::Floor => Self::new("floor(a)"),
            Unary::Ceil => Self::new("ceil(a)"),
            Unary::Round => Self::new("round(a)"),
            Unary::Sin | Unary::Cos => {
                return Err(Error::new("Vulkan promises only 11 bits of it"));
            }
        })
    }

    /// Adds the function `formula`, from arguments of these types.
    pub fn declare(self, kernel: &mut Kernel, arguments: &[DType], result: DType) {
        kernel.float("alpha", self.numbers[0]);
        kernel.float("beta", self.numbers[1]);
        kernel.code(include_str!("../shaders/maths.wgsl"));
        let argument = |(name, &dtype)| format!("{name}: {}, ", shader_type(dtype));
        let arguments: String = ('a'..).zip(arguments).map(argument).collect();
        let (result, expression) = (shader_type(result), self.expression);
        kernel.code(&format!(
            "fn formula({arguments}) -> {result} {{ return {expression}; }}"
        ));
    }

    /// The inputs are broadcast, and the result keeps the layout of the largest.
    pub fn apply(self, planner: &mut Planner, inputs: &[&View], dtype: DType) -> Result<View> {
        let shapes: Vec<_> = inputs.iter().map(|view| &view.shape[..]).collect();
        let shape = broadcast_shape(&shapes)?;
        let largest = inputs.iter().rev().max_by_key(|view| view.len());
        let order = largest
            .expect("a formula has inputs")
            .broadcast_to(&shape)?
            .order();
        let result = planner.tensor_in_order(dtype, &shape, &order)?;
        self.write(planner, inputs, &result)?;
        Ok(result)
    }

    pub fn write(self, planner: &mut Planner, inputs: &[&View], result: &View) -> Result<()> {
        let (mut kernel, order, mut arguments) = (Kernel::default(), result.order(), String::new());
        for (position, input) in inputs.iter().enumerate() {
            let name = format!("input{position}");
            kernel.read(
                &name,
                &input.broadcast_to(&result.shape)?.permute(&order),
                0,
            );
            arguments += &format!("{name}[{name}_at(index)], ");
        }
        kernel.write("result", &result.permute(&order), 0);
        let types: Vec<_> = inputs.iter().map(|input| input.dtype).collect();
        self.declare(&mut kernel, &types, result.dtype);
        kernel.code(&format!(
            "fn item(index: i32) {{ result[result_at(index)] = formula({arguments}); }}"
        ));
        planner.for_each(kernel, result.len())
    }
}

/// The same elements in row-major order, copied only if they are not.
pub fn dense(planner: &mut Planner, view: &View) -> Result<View> {
    if view.is_dense() {
        return Ok(view.clone());
    }
    let copy = planner.tensor(view.dtype, &view.shape)?;
    Formula::COPY.write(planner, &[view], &copy)?;
    Ok(copy)
}

/// The same elements under another shape, copied only if strides cannot express it.
pub fn reshape(planner: &mut Planner, view: &View, shape: &[usize]) -> Result<View> {
    if coreloom_abi::byte_len(DType::U8, shape)? != view.len() {
        let message = format!("cannot reshape {:?} to {shape:?}", view.shape);
        return Err(Error::invalid_input(message));
    }
    match view.reshaped(shape) {
        Some(reshaped) => Ok(reshaped),
        None => Ok((dense(planner, view)?.reshaped(shape)).expect("a dense view takes any shape")),
    }
}
