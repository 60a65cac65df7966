package admission

import (
	"math"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	// targetDelay is how long requests may keep waiting for their handlers. A renewal has seconds to spare.
	targetDelay = 200 * time.Millisecond
	// calm is the least pressure. It leaves a second of delay, or one stall of any length, without effect.
	calm = -1.0
	// longestStep is the most that one probe counts for.
	longestStep = 500 * time.Millisecond
	// trickle is the requests a second of one tenant and class whose shedding would free nothing.
	trickle = 10
	// retryRate is the refusals a second that make Retry-After a second longer, since refusing takes CPU too.
	retryRate = 100
	// longestRetryAfter bounds how late a client finds that the pressure is over.
	longestRetryAfter = 6
)

// Shed is the Cause of a refusal for the replica's load.
type Shed struct {
	// RetryAfter is in seconds, and differs between callers.
	RetryAfter int
}

func (Shed) Error() string { return "the replica sheds load" }

// ShedCount is how many requests of a class were shed, and when the last one was.
type ShedCount struct {
	Total int64
	Last  time.Time
}

// shedder refuses work while the replica is short of CPU, so that renewals are answered in time.
type shedder struct {
	mu sync.Mutex
	// pressure rises by one for each second in which requests wait too long, and falls as fast otherwise.
	// Class n is shed in part from n, and whole from n+1.
	pressure float64
	observed time.Time
	// demand has each tenant's requests a second. It is kept only under pressure.
	demand  map[string]*demand
	busiest float64

	shed [Write + 1]ShedCount
}

type demand struct {
	byClass [Write + 1]float64
	total   float64
}

func newShedder() *shedder { return &shedder{pressure: calm, demand: map[string]*demand{}} }

func (s *shedder) observe(delay time.Duration, now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	elapsed := now.Sub(s.observed)
	step := min(elapsed, longestStep).Seconds()
	if delay <= targetDelay {
		step = -step
	}
	s.pressure, s.observed = min(max(s.pressure+step, calm), float64(Write+1)), now
	// A count that decays by e each second stays at about the rate.
	kept := math.Exp(-min(elapsed, longestStep).Seconds())
	s.busiest *= kept
	for tenant, d := range s.demand {
		d.total *= kept
		for class := range d.byClass {
			d.byClass[class] *= kept
		}
		if d.total < 1 {
			delete(s.demand, tenant)
		}
	}
}

// admit spares the tenants that ask for little, alone or beside the busiest.
func (s *shedder) admit(class Class, tenant string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pressure == calm {
		return nil
	}
	d := s.demand[tenant]
	if d == nil {
		d = new(demand)
		s.demand[tenant] = d
	}
	d.byClass[class]++
	d.total++
	s.busiest = max(s.busiest, d.total)
	if rand.Float64() >= s.pressure-float64(class) || d.byClass[class] <= trickle || d.total*heldPerFree < s.busiest {
		return nil
	}
	s.shed[class] = ShedCount{s.shed[class].Total + 1, time.Now()}
	return &engine.Error{
		Code: engine.CodeRateLimited, Cause: Shed{RetryAfter: 1 + rand.N(min(2+int(d.total/retryRate), longestRetryAfter))},
		Detail: "this replica is short of CPU, and keeps what it has for renewals: try again, or another replica",
	}
}

func (s *shedder) totals() [Write + 1]ShedCount {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.shed
}
