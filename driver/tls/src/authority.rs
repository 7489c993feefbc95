//! A certificate authority of berth's own: a sandbox's, or a server's.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, Error, ExtendedKeyUsagePurpose, GeneralSubtree,
    IsCa, Issuer, KeyPair, KeyUsagePurpose, NameConstraints, date_time_ymd,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// For a guest whose clock is behind. Browsers refuse a certificate that lasts much over a year in all.
const DAYS_BEFORE: u32 = 30;
const DAYS_AFTER: u32 = 300;

/// All of it follows from its key, so a guest that has trusted it once goes on doing so.
pub struct Authority {
    parameters: CertificateParams,
    key: KeyPair,
}

fn subject(common_name: String) -> DistinguishedName {
    let mut name = DistinguishedName::new();
    name.push(DnType::CommonName, common_name);
    name
}

/// The library's own choice, P-384, takes many times as long at each start and each connection.
fn new_key_pair() -> Result<KeyPair, Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

impl Authority {
    /// In PKCS #8.
    pub fn new_key() -> Result<Vec<u8>, Error> {
        Ok(new_key_pair()?.serialize_der())
    }

    pub fn from_key(key: &[u8]) -> Result<Self, Error> {
        let key = KeyPair::try_from(key)?;
        let mut parameters = CertificateParams::default();
        let id = hex::encode(parameters.key_identifier(&key));
        parameters.distinguished_name = subject(format!("berth sandbox {id}"));
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        parameters.not_before = date_time_ymd(2020, 1, 1);
        parameters.not_after = date_time_ymd(2120, 1, 1);
        Ok(Self { parameters, key })
    }

    /// It can vouch only for the names under `domain`, so trusting it opens no others.
    pub fn limited_to(mut self, domain: &str) -> Self {
        let id = hex::encode(&self.parameters.key_identifier(&self.key)[..8]);
        self.parameters.distinguished_name = subject(format!("berth server {id}"));
        self.parameters.name_constraints = Some(NameConstraints {
            permitted_subtrees: vec![GeneralSubtree::DnsName(domain.into())],
            excluded_subtrees: Vec::new(),
        });
        self
    }

    pub fn certificate_pem(&self) -> Result<String, Error> {
        Ok(self.parameters.self_signed(&self.key)?.pem())
    }

    /// A certificate for a server of this name, and its key.
    pub fn issue(&self, name: &str) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>), Error> {
        let mut parameters = CertificateParams::new([name.to_owned()])?;
        parameters.distinguished_name = subject("berth".into());
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        parameters.use_authority_key_identifier_extension = true;
        parameters.not_before = (SystemTime::now() - DAYS_BEFORE * DAY).into();
        parameters.not_after = (SystemTime::now() + DAYS_AFTER * DAY).into();
        let key = new_key_pair()?;
        let certificate = parameters.signed_by(&key, &Issuer::from_params(&self.parameters, &self.key))?;
        Ok((certificate.into(), PrivateKeyDer::Pkcs8(key.serialize_der().into())))
    }
}
