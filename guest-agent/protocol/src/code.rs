//! The stable code of each kind of failure. Programs match on these; the messages beside them may change.
//!
//! A released code keeps its spelling and its meaning. `docs/errors.md` describes each.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! codes {
    ($($variant:ident = $name:literal,)*) => {
        /// It travels as its name, so a peer that is newer may send one that reads as `Unknown`.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(from = "String", into = "&'static str")]
        pub enum Code {
            $($variant,)*
        }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

codes! {
    InvalidArgument = "invalid_argument",
    InvalidSetting = "invalid_setting",
    LimitReached = "limit_reached",
    PermissionDenied = "permission_denied",
    Unsupported = "unsupported",
    Outdated = "outdated",

    NoSuchSandbox = "no_such_sandbox",
    NameTaken = "name_taken",
    NotRunning = "not_running",
    StillRunning = "still_running",
    Paused = "paused",
    Stopping = "stopping",
    Stale = "stale",
    BootFailed = "boot_failed",
    MachineFailed = "machine_failed",
    GuestUnresponsive = "guest_unresponsive",
    GuestFailed = "guest_failed",

    CommandNotFound = "command_not_found",
    NotExecutable = "not_executable",
    NoSuchUser = "no_such_user",
    NoSuchWorkdir = "no_such_workdir",
    NoSuchProcess = "no_such_process",
    IdTaken = "id_taken",
    ProcessEnded = "process_ended",
    ProcessLost = "process_lost",
    OutputGone = "output_gone",
    BeyondOutput = "beyond_output",
    InputBusy = "input_busy",
    InputClosed = "input_closed",
    BeyondInput = "beyond_input",

    NoSuchFile = "no_such_file",
    WrongFileType = "wrong_file_type",
    FolderNotEmpty = "folder_not_empty",
    FileDenied = "file_denied",
    FileChanged = "file_changed",
    GuestFull = "guest_full",

    Unauthenticated = "unauthenticated",
    NotAllowed = "not_allowed",
    NoSuchRoute = "no_such_route",
    KeyReused = "key_reused",

    ChannelLost = "channel_lost",
    Disconnected = "disconnected",
    ConnectionRefused = "connection_refused",
    CannotListen = "cannot_listen",
    CopyFailed = "copy_failed",
    ProtocolError = "protocol_error",

    NoSuchImage = "no_such_image",
    InvalidImage = "invalid_image",
    ImageInUse = "image_in_use",
    WrongPlatform = "wrong_platform",
    LoginRefused = "login_refused",
    RegistryUnreachable = "registry_unreachable",
    Cancelled = "cancelled",
    NoSuchSnapshot = "no_such_snapshot",
    UnlikeCpu = "unlike_cpu",
    NoSuchVolume = "no_such_volume",
    VolumeInUse = "volume_in_use",
    Suspended = "suspended",

    NoKvm = "no_kvm",
    NoKernel = "no_kernel",
    KernelBuildFailed = "kernel_build_failed",
    MissingProgram = "missing_program",
    NoSpace = "no_space",
    Damaged = "damaged",
    NewerFormat = "newer_format",
    FileError = "file_error",
    SystemError = "system_error",
    Unknown = "unknown",
}

impl From<String> for Code {
    fn from(name: String) -> Self {
        Self::ALL.iter().copied().find(|code| code.name() == name).unwrap_or(Self::Unknown)
    }
}

impl From<Code> for &'static str {
    fn from(code: Code) -> Self {
        code.name()
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_exactly_these_codes() {
        let rows = include_str!("../../../docs/errors.md").lines().filter_map(|line| line.strip_prefix("| `"));
        let documented: Vec<_> = rows.filter_map(|row| row.split('`').next()).collect();
        assert_eq!(documented, Code::ALL.iter().map(|code| code.name()).collect::<Vec<_>>());
    }

    #[test]
    fn a_code_from_a_newer_peer_reads_as_unknown() {
        let read = |name: &str| postcard::from_bytes::<Code>(&postcard::to_stdvec(name).unwrap()).unwrap();
        assert_eq!([read("paused"), read("not_invented_yet")], [Code::Paused, Code::Unknown]);
    }
}
