package etcd

import (
	"context"
	"errors"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
)

// login keeps a token from etcd. clientv3's own sends the expired token along
// with the password, which etcd 3.4 refuses for ever, and it costs etcd a
// bcrypt for each stream and each call that meets an expiry.
type login struct {
	user, password string
	token          atomic.Pointer[string]
	mutex          *semaphore.Weighted
}

func (*login) RequireTransportSecurity() bool { return false }

func (l *login) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	request, _ := credentials.RequestInfoFromContext(ctx)
	if token := l.token.Load(); token != nil && *token != "" && request.Method != pb.Auth_Authenticate_FullMethodName {
		return map[string]string{rpctypes.TokenFieldNameGRPC: *token}, nil
	}
	return nil, nil
}

// intercept repeats a call that etcd refused for its token. Streams need none
// of this, as the registry's constant probe keeps the token fresh.
func (l *login) intercept(
	ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
) error {
	used := l.token.Load()
	err := invoke(ctx, method, req, reply, conn, opts...)
	cause := rpctypes.Error(err)
	refused := errors.Is(cause, rpctypes.ErrInvalidAuthToken) || errors.Is(cause, rpctypes.ErrAuthOldRevision) ||
		errors.Is(cause, rpctypes.ErrUserEmpty)
	if !refused || method == pb.Auth_Authenticate_FullMethodName {
		return err
	}
	if err := l.replace(ctx, conn, used); err != nil {
		return err
	}
	return invoke(ctx, method, req, reply, conn, opts...)
}

// replace gets a new token, unless another caller has replaced the used one.
func (l *login) replace(ctx context.Context, conn *grpc.ClientConn, used *string) error {
	if err := l.mutex.Acquire(ctx, 1); err != nil {
		return err
	}
	defer l.mutex.Release(1)
	if l.token.Load() != used {
		return nil
	}
	resp, err := pb.NewAuthClient(conn).
		Authenticate(ctx, &pb.AuthenticateRequest{Name: l.user, Password: l.password}, grpc.WaitForReady(true))
	if err != nil && !errors.Is(rpctypes.Error(err), rpctypes.ErrAuthNotEnabled) {
		return err
	}
	l.token.Store(new(resp.GetToken()))
	return nil
}
