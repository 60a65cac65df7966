package api

func (s *Server) mountPages() {}
