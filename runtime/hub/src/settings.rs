//! The `HF_*` environment variables, read as `huggingface_hub` reads them.

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use crate::Cause;

pub struct Settings {
    /// Without a slash at its end.
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    /// How long a server may stay silent.
    pub patience: Duration,
    pub proxy: Option<ureq::Proxy>,
}

impl Settings {
    pub fn from_environment() -> Result<Self, Cause> {
        let mut settings = Self::read(|name| std::env::var_os(name))?;
        settings.proxy = ureq::Proxy::try_from_env();
        Ok(settings)
    }

    pub fn read(variable: impl Fn(&str) -> Option<OsString>) -> Result<Self, Cause> {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let text = |name| Some(variable(name)?.to_string_lossy().into_owned());
        let user = variable("HOME").map(PathBuf::from);
        let user = user.or_else(std::env::home_dir);
        // Service files and Dockerfiles pass a `~` on as it is.
        let path = |name| {
            let path = PathBuf::from(variable(name)?);
            Some(match (path.strip_prefix("~"), &user) {
                (Ok(rest), Some(user)) => user.join(rest),
                _ => path,
            })
        };
        let home = path("HF_HOME").or_else(|| {
            let caches = path("XDG_CACHE_HOME").or_else(|| Some(user.as_ref()?.join(".cache")));
            Some(caches?.join("huggingface"))
        });
        let in_home = |name| Some(home.as_ref()?.join(name));
        let saved_token = || {
            let file = path("HF_TOKEN_PATH").or_else(|| in_home("token"))?;
            std::fs::read_to_string(file).ok()
        };
        let token = text("HF_TOKEN").or_else(saved_token);
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let offline = text("HF_HUB_OFFLINE").unwrap_or_default().to_uppercase();
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or_else(|| "30".into());
        let seconds: NonZeroU32 = seconds.parse().map_err(|_| Cause::BadTimeout(seconds))?;
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: cache.or_else(|| in_home("hub")).ok_or(Cause::NoHome)?,
            token: (token.map(|token| token.trim().to_owned())).filter(|token| !token.is_empty()),
            offline: ["1", "ON", "YES", "TRUE"].contains(&offline.as_str()),
            patience: Duration::from_secs(seconds.get().into()),
            proxy: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Settings {
        let value = |name: &str| variables.iter().find(|pair| pair.0 == name);
        Settings::read(|name| value(name).map(|pair| pair.1.into())).unwrap()
    }

    #[test]
    fn the_most_specific_variable_places_the_cache() {
        let variables = [
            ("HOME", "/u"),
            ("XDG_CACHE_HOME", "/x"),
            ("HF_HOME", "~/h"),
            ("HF_HUB_CACHE", "/c"),
        ];
        let caches = [
            "/u/.cache/huggingface/hub",
            "/x/huggingface/hub",
            "/u/h/hub",
            "/c",
        ];
        for (last, cache) in caches.into_iter().enumerate() {
            assert_eq!(read(&variables[..=last]).cache, PathBuf::from(cache));
        }
    }

    #[test]
    fn a_saved_token_gives_way_to_the_variable() {
        let home = tempfile::tempdir().unwrap();
        std::fs::write(home.path().join("token"), "saved\n").unwrap();
        let home = ("HF_HOME", home.path().to_str().unwrap());
        assert_eq!(read(&[home]).token.unwrap(), "saved");
        assert_eq!(read(&[home, ("HF_TOKEN", "set")]).token.unwrap(), "set");
        assert!(read(&[home, ("HF_HUB_OFFLINE", "true")]).offline);
        assert!(!read(&[home, ("HF_HUB_OFFLINE", "0")]).offline);
    }

    #[test]
    fn a_timeout_that_cannot_be_kept_is_an_error() {
        for bad in ["0", "10.5", "soon"] {
            let value = |name: &str| (name == "HF_HUB_DOWNLOAD_TIMEOUT").then_some(bad);
            let home = |name: &str| (name == "HF_HOME").then_some("/hf");
            let read = Settings::read(|name| value(name).or(home(name)).map(Into::into));
            assert!(matches!(read, Err(Cause::BadTimeout(text)) if text == bad));
        }
    }
}
