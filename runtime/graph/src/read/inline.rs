//! Replaces each call of a model-local function with the function's nodes.

use std::collections::{HashMap, HashSet};
use std::mem::take;

use coreloom_abi::{Error, Result};

use super::import::domain;
use super::price::Kind;
use super::screen::weigh;
use crate::limits::{Allowance, INLINED, MAX_NESTING, MAX_NODES};
use crate::operators::version;
use crate::proto::{AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto};

pub(super) fn functions(model: &mut ModelProto) -> Result<()> {
    let functions = take(&mut model.functions);
    let Some(graph) = model.graph.as_mut().filter(|_| !functions.is_empty()) else {
        return Ok(());
    };
    // The model's own imports come first, and so win.
    let mut opsets = HashMap::new();
    let own = take(&mut model.opset_import);
    for import in own
        .iter()
        .chain(functions.iter().flat_map(|it| &it.opset_import))
    {
        opsets.entry(domain(import.domain())).or_insert_with(|| {
            model.opset_import.push(import.clone());
            import.version()
        });
    }
    let mut inliner = Inliner {
        functions: (functions.iter())
            .map(|it| ((domain(it.domain()), it.name(), it.overload()), it))
            .collect(),
        opsets,
        prefixes: HashSet::new(),
        nodes: 0,
        inlined: INLINED,
    };
    graph.node = inliner.expand(take(&mut graph.node), 0)?;
    Ok(())
}

struct Inliner<'a> {
    functions: HashMap<(&'a str, &'a str, &'a str), &'a FunctionProto>,
    opsets: HashMap<&'a str, i64>,
    prefixes: HashSet<String>,
    /// How many have been made so far.
    nodes: usize,
    inlined: Allowance,
}

impl Inliner<'_> {
    fn expand(&mut self, nodes: Vec<NodeProto>, depth: usize) -> Result<Vec<NodeProto>> {
        if depth > MAX_NESTING {
            return Err(Error::new(format!(
                "a function calls itself, or functions and subgraphs nest more than {MAX_NESTING} deep"
            )));
        }
        let mut expanded = Vec::with_capacity(nodes.len());
        for mut node in nodes {
            self.nodes += 1;
            let key = (domain(node.domain()), node.op_type(), node.overload());
            if let Some(&function) = self.functions.get(&key) {
                let body = self.call(function, &node);
                let body =
                    body.map_err(|error| error.context(format!("function {:?}", function.name())))?;
                expanded.extend(self.expand(body, depth + 1)?);
                continue;
            }
            for body in node.attribute.iter_mut().filter_map(|it| it.g.as_mut()) {
                body.node = self.expand(take(&mut body.node), depth + 1)?;
            }
            expanded.push(node);
        }
        Ok(expanded)
    }

    /// The function's nodes, under the caller's names and with its attributes.
    fn call(&mut self, function: &FunctionProto, caller: &NodeProto) -> Result<Vec<NodeProto>> {
        if caller.input.len() > function.input.len() || caller.output.len() > function.output.len()
        {
            return Err(Error::new("a call has too many inputs or outputs"));
        }
        self.inlined.spend(weigh(Kind::Function, function)?)?;
        self.check_opsets(function)?;
        let mut prefix = Some(caller.name())
            .filter(|it| !it.is_empty())
            .unwrap_or(function.name())
            .to_owned();
        while !self.prefixes.insert(prefix.clone()) {
            prefix = format!("{prefix}_{}", self.nodes);
        }
        let actuals = caller
            .input
            .iter()
            .map(String::as_str)
            .chain(std::iter::repeat(""));
        let mut call = Call {
            names: function
                .input
                .iter()
                .map(String::as_str)
                .zip(actuals)
                .collect(),
            // The caller's attributes come last, and so replace the defaults.
            attributes: (function.attribute_proto.iter().chain(&caller.attribute))
                .map(|it| (it.name(), it))
                .collect(),
            prefix,
            inlined: &mut self.inlined,
        };
        let mut body = function.node.clone();
        let mut copies = Vec::new();
        for (formal, actual) in function
            .output
            .iter()
            .zip(&caller.output)
            .filter(|it| !it.1.is_empty())
        {
            match call.names.get(formal.as_str()) {
                // The function hands back an input, or one value twice.
                Some(&source) => copies.push(identity(source, actual)),
                None => drop(call.names.insert(formal, actual)),
            }
        }
        call.bind(&mut body)?;
        if self.nodes + body.len() > MAX_NODES {
            return Err(Error::new(format!(
                "its calls make more than the limit of {MAX_NODES} nodes"
            )));
        }
        body.extend(copies);
        Ok(body)
    }

    /// A function may import another opset only if that changes none of its operators.
    fn check_opsets(&self, function: &FunctionProto) -> Result<()> {
        let own: HashMap<&str, i64> = (function.opset_import.iter())
            .map(|import| (domain(import.domain()), import.version()))
            .collect();
        for node in &function.node {
            let (name, op) = (domain(node.domain()), node.op_type());
            if let (Some(&own), Some(&model)) = (own.get(name), self.opsets.get(name))
                && version(name, op, own) != version(name, op, model)
            {
                return Err(Error::new(format!(
                    "{op} differs between its opset, {own}, and the model's, {model}"
                )));
            }
        }
        Ok(())
    }
}

fn identity(input: &str, output: &str) -> NodeProto {
    NodeProto {
        op_type: Some("Identity".into()),
        input: vec![input.into()],
        output: vec![output.into()],
        ..NodeProto::default()
    }
}

/// What one call binds a function's names to.
struct Call<'a> {
    names: HashMap<&'a str, &'a str>,
    attributes: HashMap<&'a str, &'a AttributeProto>,
    prefix: String,
    inlined: &'a mut Allowance,
}

impl Call<'_> {
    fn bind(&mut self, nodes: &mut [NodeProto]) -> Result<()> {
        for node in nodes {
            for name in node.input.iter_mut().chain(&mut node.output) {
                self.rename(name)?;
            }
            let name = Some(node.name())
                .filter(|it| !it.is_empty())
                .unwrap_or(node.op_type());
            node.name = Some(format!("{}/{name}", self.prefix));
            self.inlined.spend(node.name().len())?;
            for mut attribute in take(&mut node.attribute) {
                if attribute.ref_attr_name().is_empty() {
                    if let Some(body) = &mut attribute.g {
                        self.bind_graph(body)?;
                    }
                    node.attribute.push(attribute);
                } else if let Some(&given) = self.attributes.get(attribute.ref_attr_name()) {
                    self.inlined.spend(weigh(Kind::Attribute, given)?)?;
                    let name = attribute.name;
                    node.attribute.push(AttributeProto {
                        name,
                        ..given.clone()
                    });
                }
            }
        }
        Ok(())
    }

    fn bind_graph(&mut self, graph: &mut GraphProto) -> Result<()> {
        let infos = graph
            .input
            .iter_mut()
            .chain(&mut graph.output)
            .chain(&mut graph.value_info);
        let sparse = graph
            .sparse_initializer
            .iter_mut()
            .flat_map(|it| &mut it.values);
        let tensors = graph.initializer.iter_mut().chain(sparse);
        for name in infos
            .flat_map(|it| &mut it.name)
            .chain(tensors.flat_map(|it| &mut it.name))
        {
            self.rename(name)?;
        }
        self.bind(&mut graph.node)
    }

    fn rename(&mut self, name: &mut String) -> Result<()> {
        if !name.is_empty() {
            *name = match self.names.get(name.as_str()) {
                Some(&actual) => actual.into(),
                None => format!("{}::{name}", self.prefix),
            };
        }
        self.inlined.spend(name.len())
    }
}
