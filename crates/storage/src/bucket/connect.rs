//! A store's client, configured from the environment.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};

use super::address::Service;
use super::errors::name_credential_type;
use crate::http::crypto_provider;

/// Enough for one part of a file on a slow line.
const TIMEOUT: &str = "120s";

/// How long a download or a listing may stay silent. An upload is silent until it ends, so it has no such limit.
const READ_TIMEOUT: &str = "15s";

pub struct Stores {
    pub for_reading: Arc<dyn ObjectStore>,
    pub for_writing: Arc<dyn ObjectStore>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// An endpoint that is given as `http://` is allowed to go without TLS.
fn is_http(endpoint: Option<String>) -> Result<bool> {
    let Some(endpoint) = endpoint else { return Ok(false) };
    let scheme = endpoint.parse::<ureq::http::Uri>().ok().and_then(|uri| uri.scheme_str().map(str::to_owned));
    ensure!(
        matches!(scheme.as_deref(), Some("http" | "https")),
        "the endpoint is not of the form https://HOST or http://HOST:PORT"
    );
    Ok(scheme.as_deref() == Some("http"))
}

/// A value from a file or a Kubernetes secret often ends in a newline, at which `object_store` would panic.
fn trimmed(mut builder: AmazonS3Builder) -> Result<AmazonS3Builder> {
    use AmazonS3ConfigKey::{AccessKeyId, Endpoint, Region, S3Endpoint, SecretAccessKey, Token};

    for key in [AccessKeyId, SecretAccessKey, Token, Region, Endpoint, S3Endpoint] {
        if let Some(value) = builder.get_config_value(&key) {
            ensure!(
                value.trim().bytes().all(|byte| byte.is_ascii_graphic()),
                "{} has a space or an odd character",
                key.as_ref().to_uppercase()
            );
            builder = builder.with_config(key, value.trim());
        }
    }
    Ok(builder)
}

pub fn stores(service: Service, bucket: &str) -> Result<Stores> {
    let _installed_already = crypto_provider().install_default();
    // The library retries only briefly. `Client` makes the longer waits, which the user has to be told of.
    let retry = RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(5), ..RetryConfig::default() };
    Ok(match service {
        Service::S3 => {
            let mut builder = trimmed(AmazonS3Builder::from_env())?.with_bucket_name(bucket).with_retry(retry);
            // A bulk deletion hides its refusals in a success.
            builder = builder.with_disable_bulk_delete(true);
            let endpoint = |key| builder.get_config_value(&key);
            if is_http(endpoint(AmazonS3ConfigKey::S3Endpoint).or(endpoint(AmazonS3ConfigKey::Endpoint)))? {
                builder = builder.with_allow_http(true);
            }
            let timeout = variable("AWS_TIMEOUT").unwrap_or(TIMEOUT.into());
            builder = builder.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), timeout);
            let read_timeout = variable("AWS_READ_TIMEOUT").unwrap_or(READ_TIMEOUT.into());
            let reading =
                builder.clone().with_config(AmazonS3ConfigKey::Client(ClientConfigKey::ReadTimeout), read_timeout);
            Stores { for_reading: Arc::new(reading.build()?), for_writing: Arc::new(builder.build()?) }
        }
        Service::Google => {
            // The error for a missing file would show its name, key and all.
            let paths = [
                "GOOGLE_APPLICATION_CREDENTIALS",
                "GOOGLE_SERVICE_ACCOUNT",
                "GOOGLE_SERVICE_ACCOUNT_PATH",
                "SERVICE_ACCOUNT",
            ];
            if let Some(name) = paths
                .into_iter()
                .find(|name| variable(name).is_some_and(|value| value.contains('{') || value.len() > 1000))
            {
                bail!("{name} takes a file's path; put the key itself in GOOGLE_SERVICE_ACCOUNT_KEY");
            }
            let mut builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket).with_retry(retry);
            if is_http(builder.get_config_value(&GoogleConfigKey::BaseUrl))? {
                builder = builder.with_config(GoogleConfigKey::Client(ClientConfigKey::AllowHttp), "true");
            }
            let timeout = variable("GOOGLE_TIMEOUT").unwrap_or(TIMEOUT.into());
            builder = builder.with_config(GoogleConfigKey::Client(ClientConfigKey::Timeout), timeout);
            let read_timeout = variable("GOOGLE_READ_TIMEOUT").unwrap_or(READ_TIMEOUT.into());
            let reading =
                builder.clone().with_config(GoogleConfigKey::Client(ClientConfigKey::ReadTimeout), read_timeout);
            Stores {
                for_reading: Arc::new(reading.build().map_err(name_credential_type)?),
                for_writing: Arc::new(builder.build()?),
            }
        }
    })
}

/// What to set, if the store cannot be used.
pub fn remedy(service: Service) -> &'static str {
    match service {
        Service::S3 => {
            "Check the bucket's name, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL; \
             profiles in ~/.aws are not read"
        }
        Service::Google => "Check the bucket's name and GOOGLE_APPLICATION_CREDENTIALS",
    }
}

/// The values of the environment's credentials.
pub fn secrets() -> Vec<String> {
    let is_secret = |name: &str| {
        ["AWS_", "GOOGLE_"].iter().any(|start| name.starts_with(start))
            && ["KEY", "TOKEN", "SECRET"].iter().any(|word| name.contains(word))
    };
    let variables =
        std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    variables
        .filter(|(name, value)| is_secret(name) && !name.ends_with("_FILE") && value.trim().len() > 3)
        .map(|(_, value)| value.trim().to_owned())
        .collect()
}
