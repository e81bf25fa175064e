import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { temporaryFolder } from './tiny-checkpoint.js';

/** Makes a certificate that is its own authority, for a name such as `DNS:localhost`. Needs openssl. */
export function selfSignedCertificate(altName) {
  const folder = temporaryFolder();
  const [cert, key] = [join(folder, 'tls.crt'), join(folder, 'tls.key')];
  const request = 'req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'.split(' ');
  const subject = ['-subj', `/CN=${altName}`, '-addext', `subjectAltName=${altName}`];
  execFileSync('openssl', [...request, ...subject, '-out', cert, '-keyout', key], { stdio: 'ignore' });
  return { folder, cert, key };
}
