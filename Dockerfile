FROM --platform=$BUILDPLATFORM golang:1.26-alpine AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS
ARG TARGETARCH
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH go build -trimpath -ldflags='-s -w' -o /kvregistry ./cmd/kvregistry

# Alpine's wget runs the health check in docker-compose.yml.
FROM alpine:3.22
# A named volume takes its owner from the directory that it is mounted on.
RUN install -d -o 65532 -g 65532 /etc/kvregistry /var/lib/kvregistry
COPY --from=build /kvregistry /usr/local/bin/kvregistry
USER 65532:65532
WORKDIR /var/lib/kvregistry
EXPOSE 7600
ENTRYPOINT ["kvregistry"]
CMD ["serve", "--listen", "0.0.0.0:7600", "--tokens", "/etc/kvregistry/tokens.yaml", \
     "--tls-cert", "/etc/kvregistry/tls/tls.crt", "--tls-key", "/etc/kvregistry/tls/tls.key"]
