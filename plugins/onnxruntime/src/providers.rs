//! Execution providers: finding those that the user names, and adding them to a session.

use std::collections::BTreeMap;
use std::ptr;

use coreloom_abi::{Error, Link, Result, options};
use ort_sys::OrtSessionOptions;

use crate::api::{Names, Owned, Runtime, call, create, text};

const SUFFIX: &str = "ExecutionProvider";

pub type Settings = BTreeMap<String, String>;

pub struct Provider {
    /// As ONNX Runtime spells it, less the suffix.
    name: String,
    settings: Settings,
}

/// The providers of these names. ONNX Runtime would pass over one that it lacks; this fails.
pub fn choose(
    runtime: Runtime,
    names: &[String],
    settings: &BTreeMap<String, Settings>,
) -> Result<Vec<Provider>> {
    let available = available(runtime)?;
    let available: Vec<&str> = available.iter().map(|name| short(name)).collect();
    let mut chosen = Vec::new();
    for name in names {
        let is_meant = |known: &&&str| known.eq_ignore_ascii_case(short(name));
        let Some(&known) = available.iter().find(is_meant) else {
            let unknown = options::unknown("provider", name, &available);
            return Err(Error::new(unknown).context("in this build of ONNX Runtime"));
        };
        // It is always there, and takes whatever is left.
        if known == "CPU" {
            break;
        }
        chosen.push(Provider {
            name: known.into(),
            settings: settings.get(name).cloned().unwrap_or_default(),
        });
    }
    Ok(chosen)
}

/// For a provider that runs on a graphics card, the figures of an ordinary one.
pub fn link(name: &str) -> Option<Link> {
    let cards = ["CUDA", "Tensorrt", "NvTensorRTRTX", "MIGraphX"];
    let is_card = cards.iter().any(|it| it.eq_ignore_ascii_case(short(name)));
    is_card.then_some(Link {
        flops_per_second: 5e12,
        bytes_per_second: 1e10,
        latency_seconds: 50e-6,
    })
}

fn short(name: &str) -> &str {
    name.strip_suffix(SUFFIX).unwrap_or(name)
}

fn available(runtime: Runtime) -> Result<Vec<String>> {
    let (mut list, mut count) = (ptr::null_mut(), 0);
    // SAFETY: the library fills in a list of `count` strings, which is read before it goes back.
    unsafe {
        call!(runtime, GetAvailableProviders(&mut list, &mut count))?;
        let names = (0..count as usize).map(|it| text(*list.add(it))).collect();
        call!(runtime, ReleaseAvailableProviders(list, count))?;
        Ok(names)
    }
}

impl Provider {
    pub fn append(&self, runtime: Runtime, options: &Owned<OrtSessionOptions>) -> Result<()> {
        let result = self.try_append(runtime, options.get());
        result.map_err(|error| error.context(format!("the provider {}", self.name)))
    }

    fn try_append(&self, runtime: Runtime, options: *mut OrtSessionOptions) -> Result<()> {
        let name = Names::new([&format!("{}{SUFFIX}", self.name)])?;
        let owners = [
            Names::new(self.settings.keys())?,
            Names::new(self.settings.values())?,
        ];
        let lists = owners.each_ref().map(Names::pointers);
        let (keys, values, count) = (lists[0].as_ptr(), lists[1].as_ptr(), self.settings.len());
        // SAFETY: the options are alive, and the lists hold `count` C strings each.
        unsafe {
            match self.name.as_str() {
                "CUDA" => {
                    let cuda = create!(
                        runtime,
                        CreateCUDAProviderOptions(),
                        ReleaseCUDAProviderOptions
                    )?;
                    call!(
                        runtime,
                        UpdateCUDAProviderOptions(cuda.get(), keys, values, count)
                    )?;
                    call!(
                        runtime,
                        SessionOptionsAppendExecutionProvider_CUDA_V2(options, cuda.get())
                    )
                }
                "Tensorrt" => {
                    let rt = create!(
                        runtime,
                        CreateTensorRTProviderOptions(),
                        ReleaseTensorRTProviderOptions
                    )?;
                    call!(
                        runtime,
                        UpdateTensorRTProviderOptions(rt.get(), keys, values, count)
                    )?;
                    call!(
                        runtime,
                        SessionOptionsAppendExecutionProvider_TensorRT_V2(options, rt.get())
                    )
                }
                _ => {
                    let name = name.pointers()[0];
                    call!(
                        runtime,
                        SessionOptionsAppendExecutionProvider(options, name, keys, values, count)
                    )
                }
            }
        }
    }
}
