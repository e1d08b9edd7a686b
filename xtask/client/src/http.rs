//! HTTP/1.1 on one connection.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::Input;

pub const JSON_LENGTH: &str = "inference-header-content-length";

pub struct Http(BufReader<TcpStream>);

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HashMap<String, String>,
    pub body: Vec<u8>,
}

/// A request's bytes. `headers` are whole lines.
pub fn request(method: &str, path: &str, headers: &str, body: &[u8]) -> Vec<u8> {
    let length = body.len();
    let head = format!("{method} {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {length}\r\n");
    [head.as_bytes(), headers.as_bytes(), b"\r\n", body].concat()
}

/// An inference with binary inputs and outputs, and these integer parameters.
pub fn inference(model: &str, inputs: &[Input], parameters: &[(&str, u64)]) -> Vec<u8> {
    let describe = |input: &Input| {
        json!({
            "name": input.name, "datatype": input.datatype, "shape": input.shape,
            "parameters": {"binary_data_size": input.bytes.len()},
        })
    };
    let described = Value::from_iter(inputs.iter().map(describe));
    let mut head = json!({"inputs": described, "parameters": {"binary_data_output": true}});
    for (name, value) in parameters {
        head["parameters"][name] = json!(value);
    }
    let mut body = head.to_string().into_bytes();
    let header = format!("{JSON_LENGTH}: {}\r\n", body.len());
    inputs.iter().for_each(|input| body.extend(&input.bytes));
    request("POST", &format!("/v2/models/{model}/infer"), &header, &body)
}

impl Http {
    pub fn connect(address: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.0.get_mut().write_all(bytes)?)
    }

    pub fn receive(&mut self) -> Result<Answer> {
        let mut lines = (&mut self.0).lines();
        let first = lines.next().context("the connection is closed")??;
        let status = first.split(' ').nth(1).context("no status")?.parse()?;
        let mut headers = HashMap::new();
        for line in lines {
            match line?.split_once(": ") {
                Some((name, value)) => headers.insert(name.to_lowercase(), value.to_owned()),
                None => break,
            };
        }
        let length = headers
            .get("content-length")
            .map_or(Ok(0), |it| it.parse())?;
        let mut body = Vec::with_capacity(length);
        (&mut self.0).take(length as u64).read_to_end(&mut body)?;
        ensure!(body.len() == length, "the body is cut short");
        Ok(Answer {
            status,
            headers,
            body,
        })
    }

    pub fn exchange(&mut self, request: &[u8]) -> Result<Answer> {
        self.send(request)?;
        self.receive()
    }
}

impl Answer {
    /// Its JSON, and what follows that.
    pub fn parts(&self) -> Result<(Value, &[u8])> {
        let length = self.headers.get(JSON_LENGTH).map(|text| text.parse());
        let (json, binary) = (self.body).split_at(length.unwrap_or(Ok(self.body.len()))?);
        Ok((serde_json::from_slice(json)?, binary))
    }
}
