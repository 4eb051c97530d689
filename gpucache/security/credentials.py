"""An operator's tasks on issued credentials: list, renew, revoke, and rotate their CA.

They run on a command's thread. A server may be running meanwhile, and notices that the files have
changed.
"""

import contextlib
import datetime
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm

from gpucache.base.files import write_atomically
from gpucache.errors import ConfigError, Error
from gpucache.security.acl import MEMBER_PREFIX
from gpucache.security.authority import Authority, key_id, lifetime_of
from gpucache.security.revocations import Issued, IssuedKey, Revocation, Revocations
from gpucache.security.state_directory import State
from gpucache.transport.control.tls import SHARD_NAME, Credentials, read_pem

CredentialsKind = Literal["client", "shard", "server"]
Standing = Literal["valid", "replaced", "expired", "old CA", "revoked"]


@dataclass(frozen=True, slots=True)
class ListedCredentials:
    """One row of `gpucache credentials list`."""

    name: str
    kind: CredentialsKind | Literal["outside"]
    standing: Standing
    key: str | None
    expires: datetime.datetime | None
    file: str | None


@dataclass(frozen=True, slots=True)
class _CredentialsFile:
    """Credentials whose file is in the state directory."""

    kind: CredentialsKind
    path: Path
    certificate: x509.Certificate

    @property
    def name(self) -> str:
        return self.path.stem


def listing(state: State) -> list[ListedCredentials]:
    """List each key that was issued here and has not long expired, and all other revocations."""
    with state.changing():
        return _listing(state)


def _listing(state: State) -> list[ListedCredentials]:
    revoked = Revocations.read(state.revocations_file, missing_ok=True).revoked
    files = {key_id(each.certificate): each for each in _files(state)}
    issued = {each.key: each for each in _issued_keys(state)}
    issued |= {key: IssuedKey.of(each.certificate) for key, each in files.items()}
    keys = {each.key for each in revoked}
    banned = {each.identity for each in revoked if each.key is None}
    current = {each.name for each in files.values() if each.kind == "client"}
    trusted = _trusted_issuers(state)
    rows = []
    for key, record in issued.items():
        standing: Standing = (
            "replaced" if key not in files and record.identity in current else "valid"
        )
        if record.expires < datetime.datetime.now(datetime.UTC):
            standing = "expired"
        if record.issuer not in trusted:
            standing = "old CA"
        if key in keys or record.identity in banned:
            standing = "revoked"
        if file := files.get(key):
            rows.append(
                ListedCredentials(
                    file.name, file.kind, standing, key, record.expires, str(file.path)
                )
            )
        else:
            rows.append(
                ListedCredentials(record.identity, "client", standing, key, record.expires, None)
            )
    others = (each for each in revoked if each.key not in issued)
    rows += [
        ListedCredentials(each.identity, "outside", "revoked", each.key, None, None)
        for each in others
    ]
    return sorted(rows, key=lambda row: (row.kind, row.name))


def renew(state: State, name: str) -> list[Path]:
    """Issue new keys and certificates with the same lifetime as the old ones, which stay valid."""
    state.require_authority()
    with state.changing():
        authority = state.authority()
        named = [each for each in _files(state) if each.name == name and each.kind != "server"]
        if not named:
            raise _unknown(state, name)
        for each in named:
            _reissue(state, authority, each)
    return [each.path for each in named]


def revocations_of_issued(state: State, identity: str) -> list[Revocation]:
    """What `revoke` takes to revoke every key that was issued to the identity so far."""
    state.require_authority()
    with state.changing():
        keys = [each.key for each in _issued_keys(state) if each.identity == identity]
        keys += filter(None, [_key_in_file(state, identity)])  # The list may have been lost.
    if not keys:
        if any(each.kind == "shard" and each.name == identity for each in _files(state)):
            raise _not_a_client(identity)
        raise _unknown(state, identity, "; under an outside CA use --certificate or --identity")
    return [Revocation(identity, key) for key in dict.fromkeys(keys)]


def revocation_of_certificate(path: Path) -> Revocation:
    certificate = _certificate(Credentials.at(path).certificate)
    for extension in certificate.extensions:
        if isinstance(extension.value, x509.BasicConstraints) and extension.value.ca:
            raise ConfigError(
                f"{path} is a CA's certificate; give a client's, or take the CA out of the "
                "server's credentials"
            )
    record = IssuedKey.of(certificate)
    if record.identity == SHARD_NAME or record.identity.startswith(MEMBER_PREFIX):
        raise _not_a_client(str(path))
    return Revocation(record.identity, record.key)


def revoke(state: State, *more: Revocation) -> Revocations:
    """Add revocations, and return all of them.

    A file whose key is revoked is deleted, so that its name can be issued again.
    """
    # Parsing the stored form first ensures that nothing is written that could not be read back.
    checked = Revocations.from_json(Revocations(revoked=more).to_json(), "the revocation")
    revocations = state.revoke(checked)
    with state.changing():
        for identity, key in ((each.identity, each.key) for each in more):
            if key and _key_in_file(state, identity) == key:
                if identity == "default":  # Commands on this machine need this identity.
                    state.write_client(state.authority(), identity)
                else:
                    state.credentials_file(identity).unlink()
    return revocations


def rotate(state: State) -> list[Path]:
    """Begin a rotation, or continue one that was interrupted. Return the files to hand out."""
    state.require_authority()
    with state.changing():
        authority, files = state.authority(out_of_date_ok=True), _files(state)
        if not authority.overlap:
            authority = authority.successor()
            write_atomically(state.ca_file, authority.to_pem())
        elif all(_is_signed_by(authority, each) for each in files):
            raise ConfigError(
                "a rotation is under way; hand out its files, and then run "
                "gpucache credentials rotate --finish"
            )
        for each in files:
            if not _is_signed_by(authority, each):
                _reissue(state, authority, each)
    return [each.path for each in files if each.kind != "server"]


def finish_rotation(state: State) -> list[Path]:
    """Take the old CA out of every file, keeping the keys. Return the files to hand out."""
    state.require_authority()
    with state.changing():
        rotating, files = state.authority(), _files(state)
        if not rotating.overlap:
            raise ConfigError("no rotation is under way; gpucache credentials rotate begins one")
        if not all(_is_signed_by(rotating, each) for each in files):
            raise ConfigError("the rotation was interrupted; run gpucache credentials rotate again")
        authority = Authority(rotating.key, rotating.certificate)
        for each in files:
            try:
                write_atomically(each.path, authority.with_own_chain(read_pem(each.path)))
            except (ValueError, TypeError):
                raise ConfigError(f"{each.path} has no usable key; renew it first") from None
        write_atomically(state.ca_file, authority.to_pem())
    return [each.path for each in files if each.kind != "server"]


def left_behind(state: State) -> list[str]:
    """The identities that a rotation cannot reissue, since their files have been moved away."""
    rows = listing(state)
    return sorted({row.name for row in rows if row.standing == "valid" and row.file is None})


def _trusted_issuers(state: State) -> set[str]:
    if not state.ca_file.exists():
        return set()
    authority = state.authority(out_of_date_ok=True)
    return {each.subject.rfc4514_string() for each in (authority.certificate, *authority.overlap)}


def _key_in_file(state: State, identity: str) -> str | None:
    with contextlib.suppress(Error):  # A damaged file must not prevent a revocation.
        if (path := state.credentials_file(identity)) in _paths(state, "client"):
            return key_id(_certificate(path))
    return None


def _reissue(state: State, authority: Authority, file: _CredentialsFile) -> None:
    lifetime = lifetime_of(file.certificate)
    if file.kind == "client":
        state.write_client(authority, file.name, lifetime)
    elif file.kind == "shard":
        write_atomically(file.path, authority.member_credentials(file.name, lifetime))
    else:
        write_atomically(file.path, authority.server_credentials(lifetime))


def _is_signed_by(authority: Authority, file: _CredentialsFile) -> bool:
    return file.certificate.issuer == authority.certificate.subject


def _paths(state: State, kind: CredentialsKind) -> list[Path]:
    if kind == "server":
        return [state.server_file] if state.server_file.exists() else []
    example = state.credentials_file() if kind == "client" else state.shard_credentials_file("a")
    return sorted(example.parent.glob("*.pem"))


def _files(state: State) -> list[_CredentialsFile]:
    kinds: tuple[CredentialsKind, ...] = ("server", "shard", "client")
    files = [
        _CredentialsFile(kind, path, _certificate(path))
        for kind in kinds
        for path in _paths(state, kind)
    ]
    for each in files:
        identity = IssuedKey.of(each.certificate).identity
        # Renewing a file that was copied under another name would issue that other identity.
        if each.kind == "client" and identity != each.name:
            raise ConfigError(f"{each.path} is of the identity {identity!r:.80}; move it elsewhere")
    return files


def _issued_keys(state: State) -> list[IssuedKey]:
    return list(Issued.read(state.issued_file, missing_ok=True).issued)


def _certificate(path: Path) -> x509.Certificate:
    try:
        certificate = x509.load_pem_x509_certificate(read_pem(path))
        IssuedKey.of(certificate)  # This parses the fields, which are otherwise parsed lazily.
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion, x509.DuplicateExtension):
        raise ConfigError(f"{path} holds no PEM certificate; replace it, or move it away") from None
    return certificate


def _unknown(state: State, name: str, more: str = "") -> ConfigError:
    return ConfigError(
        f"{state.path} has no credentials for {name!r:.80}; see gpucache credentials list{more}"
    )


def _not_a_client(what: str) -> ConfigError:
    return ConfigError(
        f"{what} is a shard's, and clients keep no list of revoked shards; "
        "run gpucache credentials rotate"
    )
