//! What each field of ONNX's messages takes in memory once it is decoded.

use coreloom_abi::Bytes;

use crate::{Value, proto};

/// What the allocator adds to a small block.
const BLOCK: usize = 32;

/// What a field holds, as far as memory and nesting go.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Model,
    Training,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    SparseTensor,
    ValueInfo,
    Type,
    TensorType,
    Shape,
    Dimension,
    Annotation,
    /// Any other message that holds messages. Models have few, and it is priced by its length.
    Rare,
    /// A key and its value.
    Entry,
    /// A node's input or output, which may become a value of the graph.
    Name,
    /// A string, or else a number or a field that is skipped, which take less.
    Text,
    /// Varints of this many bytes each once decoded, where the file may have had one.
    Integers(usize),
    /// Floats, which are copied as they are.
    Floats(usize),
    /// Left in the mapped file.
    Raw,
}

pub(super) enum Field {
    One(Kind),
    List(Kind),
}

impl Field {
    /// Every list has a lower number.
    pub const NUMBERS: usize = 32;
}

impl Kind {
    /// The numbers are those of `onnx-ml.proto`.
    pub fn field(self, number: u32) -> Field {
        use Field::{List, One};
        use Kind::*;
        match (self, number) {
            (Model, 20) => List(Training),
            (Model, 25) => List(Function),
            (Model, 7) | (Attribute, 6) | (Training, 1 | 2) => One(Graph),
            (Attribute, 11) => List(Graph),
            (Graph, 1) | (Function, 7) => List(Node),
            (Node, 5) | (Function, 11) => List(Attribute),
            (Attribute, 5) | (SparseTensor, 1 | 2) => One(Tensor),
            (Graph, 5) | (Attribute, 10) => List(Tensor),
            (Attribute, 22) => One(SparseTensor),
            (Graph, 15) | (Attribute, 23) => List(SparseTensor),
            (Graph, 11..=13) | (Function, 12) => List(ValueInfo),
            (ValueInfo, 2) | (Attribute, 14) => One(Type),
            (Attribute, 15) => List(Type),
            (Type, 1 | 8) => One(TensorType),
            (TensorType, 2) => One(Shape),
            (Shape, 1) => List(Dimension),
            (Graph, 14) => List(Annotation),
            (Type, 4 | 5 | 7 | 9) => One(Rare),
            (Model, 26) | (Node, 10) => List(Rare),
            (Model, 8 | 14) | (Training, 3 | 4) | (Function, 9 | 14) | (Graph, 16) => List(Entry),
            (Node, 9) | (Tensor, 13 | 16) | (ValueInfo, 4) | (Annotation, 2) => List(Entry),
            (Node, 1 | 2) => List(Name),
            (Function, 4..=6) | (Attribute, 9) | (Tensor, 6) => List(Text),
            (Tensor, 5) => List(Integers(4)),
            (Tensor, 1 | 7 | 11) | (Attribute, 8) | (SparseTensor, 3) => List(Integers(8)),
            (Tensor, 4) | (Attribute, 7) => List(Floats(4)),
            (Tensor, 10) => List(Floats(8)),
            (Tensor, 9) => One(Raw),
            _ => One(Text),
        }
    }

    /// Whether it is a message whose fields are priced one by one.
    pub fn has_fields(self) -> bool {
        use Kind::*;
        !matches!(
            self,
            Rare | Entry | Name | Text | Integers(_) | Floats(_) | Raw
        )
    }

    /// What one takes in a list or a box.
    pub fn size(self) -> usize {
        match self {
            Self::Model | Self::TensorType | Self::Shape | Self::Raw => 0,
            Self::Training => size_of::<proto::TrainingInfoProto>(),
            Self::Function => size_of::<proto::FunctionProto>(),
            Self::Graph => size_of::<proto::GraphProto>(),
            Self::Node => size_of::<proto::NodeProto>(),
            Self::Attribute => size_of::<proto::AttributeProto>(),
            Self::Tensor => size_of::<proto::TensorProto>(),
            Self::SparseTensor => size_of::<proto::SparseTensorProto>(),
            Self::ValueInfo => size_of::<proto::ValueInfoProto>(),
            Self::Type | Self::Rare => size_of::<proto::TypeProto>(),
            Self::Dimension => size_of::<proto::tensor_shape_proto::Dimension>(),
            Self::Annotation | Self::Entry => size_of::<proto::StringStringEntryProto>(),
            Self::Name => size_of::<String>(),
            Self::Text => size_of::<Bytes>(),
            Self::Integers(size) | Self::Floats(size) => size,
        }
    }

    /// What one with this `content` takes besides, without fields that are priced one by one.
    pub fn cost(self, content: &[u8]) -> usize {
        let len = content.len();
        match self {
            // Two bytes can start a list of four of the largest message in there.
            Self::Rare => len * 2 * size_of::<proto::ShardingSpecProto>(),
            Self::Entry => len + 2 * BLOCK,
            Self::Name => len + size_of::<Value>(),
            Self::Text | Self::Floats(_) => len,
            // Once in the message, and once more in the constant that is made of it.
            Self::Integers(size) => 2 * size * content.iter().filter(|&&it| it < 0x80).count(),
            _ => 0,
        }
    }
}
