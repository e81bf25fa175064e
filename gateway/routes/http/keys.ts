import { createHash, createHmac, scryptSync, timingSafeEqual } from 'node:crypto';
import type { IncomingHttpHeaders } from 'node:http';

export interface KeyOptions {
  /** With none, API routes need no key. */
  apiKey?: string[];
  adminKey?: string;
}

/** `stray` is a session's key outside that session. */
export type KeyKind = 'admin' | 'api' | 'session' | 'stray';

const sessionPrefix = 'tws_';

/** The keys that a gateway knows. A session's follows from the admin key, so every gateway knows it without the store. */
export class Keys {
  private readonly api: string[];
  private readonly admin: string | undefined;
  private readonly sessionSecret: Buffer | undefined;

  constructor({ apiKey = [], adminKey }: KeyOptions) {
    // A secret often ends in a newline, and a blank variable means no key.
    this.api = apiKey.flatMap((key) => key.trim() || []);
    this.admin = adminKey?.trim() || undefined;
    // A slow hash, since an agent could otherwise try guesses at the admin key against its own, offline and fast.
    this.sessionSecret = this.admin ? scryptSync(this.admin, 'tokenwire session keys', 32) : undefined;
  }

  get hasAdmin(): boolean {
    return this.admin !== undefined;
  }

  get hasApi(): boolean {
    return this.api.length > 0;
  }

  ofSession(id: string): string | undefined {
    return (
      this.sessionSecret && sessionPrefix + createHmac('sha256', this.sessionSecret).update(id).digest('base64url')
    );
  }

  /** The best key in a request to `session`. Anthropic's clients send `x-api-key`, and some send both headers. */
  kindOf(headers: IncomingHttpHeaders, session: string | undefined): KeyKind | undefined {
    if (!this.hasAdmin && !this.hasApi) return undefined;
    const sent = [/^Bearer +(.*)$/i.exec(headers.authorization ?? '')?.[1] ?? '', String(headers['x-api-key'] ?? '')];
    const isSent = (key?: string) => key && sent.some((each) => timingSafeEqual(digest(key), digest(each)));
    if (isSent(this.admin)) return 'admin';
    if (this.api.some(isSent)) return 'api';
    if (!sent.some((key) => key.startsWith(sessionPrefix))) return undefined;
    return session !== undefined && isSent(this.ofSession(session)) ? 'session' : 'stray';
  }
}

/** Digests have one length, so comparing them takes the same time whatever was sent. */
function digest(key: string): Buffer {
  return createHash('sha256').update(key).digest();
}
