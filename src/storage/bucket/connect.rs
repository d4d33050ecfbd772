//! A store's client, configured from the environment.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};

use super::address::Service;

/// Enough for one part of a file on a slow line.
const TIMEOUT: &str = "120s";

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// An endpoint that is given as `http://` is meant to be.
fn is_plain(endpoint: Option<String>) -> bool {
    endpoint.is_some_and(|endpoint| endpoint.starts_with("http://"))
}

pub fn store(service: Service, bucket: &str) -> Result<Arc<dyn ObjectStore>> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but needs no more than a C compiler to build")]
    let _installed_already = rustls::crypto::ring::default_provider().install_default();
    // Only a hiccup's worth, since longer waits have to be told to the user.
    let retry = RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(5), ..RetryConfig::default() };
    Ok(match service {
        Service::S3 => {
            let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry);
            if [AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::S3Endpoint]
                .iter()
                .any(|key| is_plain(builder.get_config_value(key)))
            {
                builder = builder.with_allow_http(true);
            }
            let timeout = variable("AWS_TIMEOUT").unwrap_or(TIMEOUT.into());
            Arc::new(builder.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), timeout).build()?)
        }
        Service::Google => {
            let mut builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket).with_retry(retry);
            if is_plain(builder.get_config_value(&GoogleConfigKey::BaseUrl)) {
                builder = builder.with_config(GoogleConfigKey::Client(ClientConfigKey::AllowHttp), "true");
            }
            let timeout = variable("GOOGLE_TIMEOUT").unwrap_or(TIMEOUT.into());
            Arc::new(builder.with_config(GoogleConfigKey::Client(ClientConfigKey::Timeout), timeout).build()?)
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
        .filter(|(name, value)| is_secret(name) && !name.ends_with("_FILE") && value.len() > 3)
        .map(|(_, value)| value)
        .collect()
}
