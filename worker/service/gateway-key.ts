import { createHash, timingSafeEqual } from 'node:crypto';
import { ServerInterceptingCall, type ServerInterceptor, status } from '@grpc/grpc-js';

const digest = (text: string) => createHash('sha256').update(text).digest();
const refusal = { code: status.UNAUTHENTICATED, details: 'Give the gateway and the worker the same --worker-key.' };

/** Ends every call that lacks the key, but for health checks, which a kubelet makes. */
export function keyChecks(key: string | undefined): ServerInterceptor[] {
  if (!key) return [];
  const expected = digest(`Bearer ${key}`);
  const check: ServerInterceptor = ({ path }, call) =>
    new ServerInterceptingCall(call, {
      start: (next) =>
        next({
          onReceiveMetadata(metadata, pass) {
            const sent = digest(String(metadata.get('authorization')[0] ?? ''));
            if (path.startsWith('/grpc.health.') || timingSafeEqual(sent, expected)) pass(metadata);
            else call.sendStatus(refusal);
          },
        }),
    });
  return [check];
}
