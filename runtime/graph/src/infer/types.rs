//! The type of each output. Most come from ONNX's own table; the rest depend on attributes.

use coreloom_abi::DType;

use super::facts::Call;
use crate::operators::{OutputType, schema};
use crate::read::value_type;
use crate::{Attribute, Type};

pub(super) fn output(call: Call, position: usize) -> Type {
    let found = match call.node.domain.as_str() {
        "" => special(call, position).or_else(|| tabled(call, position)),
        "com.microsoft" => contributed(call, position),
        _ => tabled(call, position),
    };
    found.unwrap_or_default()
}

fn tabled(call: Call, position: usize) -> Option<Type> {
    let rules = &schema(call.node)?.outputs;
    match *rules.get(position).or(rules.last())? {
        OutputType::LikeInput(input) => Some(call.ty(input)),
        OutputType::Fixed(code) => Some(Type::from_onnx(code)),
        OutputType::Varies => None,
    }
}

fn special(call: Call, position: usize) -> Option<Type> {
    let float = Type::from(DType::F32);
    let stated = |name: &str, default: Type| match call.attr(name, 0).map(i32::try_from) {
        Some(Ok(0)) => default,
        Some(Ok(code)) => Type::from_onnx(code),
        _ => Type::Unknown,
    };
    let input_or = |input: usize, default| {
        if call.has(input) {
            call.ty(input)
        } else {
            default
        }
    };
    Some(match (call.op(), position) {
        ("Cast" | "BitCast", _) => stated("to", Type::Unknown),
        ("ConstantOfShape", _) => call.node.tensor("value").ok()?.map_or(float, |it| it.ty),
        ("Bernoulli" | "EyeLike" | "RandomNormalLike" | "RandomUniformLike", _) => {
            stated("dtype", call.ty(0))
        }
        ("RandomNormal" | "RandomUniform", _) => stated("dtype", float),
        ("Multinomial", _) => stated("dtype", DType::I32.into()),
        ("BlackmanWindow" | "HammingWindow" | "HannWindow" | "MelWeightMatrix", _) => {
            stated("output_datatype", float)
        }
        ("QuantizeLinear", _) => stated("output_dtype", input_or(2, DType::U8.into())),
        ("DequantizeLinear", _) => stated("output_dtype", call.ty(1)),
        ("DequantizePacked", _) => stated("output_dtype", Type::Unknown),
        ("Pack", _) => stated("output_type", Type::Unknown),
        ("LayerNormalization", 1..) => stated("stash_type", float),
        // ONNX Runtime's own, though its optimiser writes it in the standard domain.
        ("SimplifiedLayerNormalization", 0) => call.ty(1),
        ("Dropout", 1) if call.node.opset < 10 => call.ty(0),
        ("LinearAttention", 1..) => input_or(3, Type::Unknown),
        ("SequenceEmpty", _) => stated("dtype", float).in_sequence(),
        ("SequenceConstruct" | "SplitToSequence", _) => call.ty(0).in_sequence(),
        ("SequenceAt" | "ConcatFromSequence", _) => Type::from_onnx(call.ty(0).element_code()),
        ("Optional", _) => match call.node.attributes.get("type") {
            Some(Attribute::Other(proto)) => value_type(proto.tp.as_ref()?).in_optional(),
            _ => call.ty(0).in_optional(),
        },
        ("OptionalGetElement", _) => match call.ty(0) {
            Type::Optional(code) => Type::from_onnx(code),
            Type::OptionalSequence(code) => Type::Sequence(code),
            plain => plain,
        },
        _ => return None,
    })
}

/// ONNX Runtime's own operators that its optimisers and quantisers leave in published models. A
/// known type lets the rest of such a model stay on other devices.
fn contributed(call: Call, position: usize) -> Option<Type> {
    if (call.op(), position) == ("EmbedLayerNormalization", 1) {
        return Some(DType::I32.into());
    }
    let like = match (call.op(), position) {
        ("Attention" | "MultiHeadAttention" | "GroupQueryAttention" | "RotaryEmbedding", 0) => 0,
        ("Gelu" | "BiasGelu" | "FastGelu" | "QuickGelu" | "FusedConv" | "FusedGemm", 0) => 0,
        ("FusedMatMul" | "MatMulNBits" | "DynamicQuantizeMatMul" | "DynamicQuantizeLSTM", 0) => 0,
        ("SkipLayerNormalization" | "SkipSimplifiedLayerNormalization", 0 | 3) => 0,
        ("QLinearAdd" | "QLinearMul" | "QLinearSigmoid" | "QLinearLeakyRelu", 0) => 0,
        ("QLinearAveragePool" | "QLinearGlobalAveragePool" | "QLinearSoftmax", 0) => 0,
        ("MultiHeadAttention" | "GroupQueryAttention", 1 | 2) => 0,
        ("QGemm", 0) if call.has(8) => 8,
        ("QGemm", 0) => 1,
        ("QLinearConcat" | "DequantizeLinear", 0) => 1,
        ("EmbedLayerNormalization" | "MatMulIntegerToFloat" | "QAttention", 0) => 2,
        _ => return None,
    };
    Some(call.ty(like))
}
